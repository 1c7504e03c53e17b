#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Recompute);

constexpr int64_t large = 8 << 20;  // elements

/// Uses an activation early and late, with the peak of memory between. It returns a tensor that shows both uses.
Tensor use_twice(const Tensor& x, bool overwrites_input) {
  const Tensor input = flip(x, {0}), activation = relu(input);
  const Tensor early = argmax(activation);
  if (overwrites_input) input.slice(0, 0, 8).fill_(-3);
  const Tensor between = argmax(flip(flip(flip(x, {0}), {0}), {0}));
  return stack({early, between, argmin(activation), amax(input)});
}

TEST_P(Recompute, ALargeActivationIsMadeAgainUnlessItsInputChanges) {
  const Tensor x = ones({large}, on_device());
  for (const bool overwrites : {false, true}) {
    auto step = compile([&] { return use_twice(x, overwrites); });
    EXPECT_TRUE(has_same_bits(step(), use_twice(x, overwrites))) << step.explain();
    EXPECT_EQ(step.stats().planned_bytes / x.nbytes(), overwrites ? 4 : 3) << step.explain();
  }
}

}  // namespace
}  // namespace kiln::test
