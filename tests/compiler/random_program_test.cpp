#include "compiler/random_program.h"

#include "compiler/launches.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(RandomPrograms);

struct Way {
  std::optional<CompileOptions> options = {};  // none: eager
  bool changes = false;                        // the host state, between calls
  bool learns_outside = false;                 // only the forward pass is compiled
};

/// All that can be seen of some steps.
TensorList run(unsigned seed, Device device, bool rounds, const Way& way) {
  RandomProgram program(seed, device, rounds);
  std::optional<UnfusedSums> exact;
  if (!rounds) exact.emplace(device);
  if (way.changes) program.start_changing();
  const auto eager = [&](const Tensor& x) { return way.learns_outside ? program.forward(x) : program.step(x); };
  auto compiled = compile(eager, way.options.value_or(CompileOptions()));
  TensorList seen;
  for (unsigned call = 0; call < (way.changes ? 8 : 3); ++call) {
    if (way.changes) program.change(call);
    const Tensor x = program.make_argument();
    const TensorList results = way.options ? compiled(x) : eager(x);
    if (way.learns_outside) program.learn(results);
    for (const Tensor& result : results) seen.push_back(result.detach().clone());
    seen.push_back(x);
    for (const Tensor& tensor : program.snapshot()) seen.push_back(tensor);
  }
  return seen;
}

/// A negative tolerance asks for the same bits.
void expect_alike(const TensorList& actual, const TensorList& wanted, double tolerance) {
  ASSERT_EQ(actual.size(), wanted.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].dtype(), wanted[i].dtype()) << "tensor " << i;
    ASSERT_TRUE(tolerance < 0 ? has_same_bits(actual[i], wanted[i]) : is_close(actual[i], wanted[i], tolerance))
        << "tensor " << i << " of " << actual.size();
  }
}

unsigned seed_count(Device device) { return device.is_cuda() ? case_count(4, 40) : case_count(100, 5000); }

TEST_P(RandomPrograms, ExactOnesGiveTheEagerValues) {
  for (unsigned seed = 1; seed <= seed_count(device()) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    expect_alike(run(seed, device(), false, {CompileOptions()}), run(seed, device(), false, {}), 0);
  }
}

TEST_P(RandomPrograms, OnesWithProductsAgreeToRoundingAndRepeatBitForBit) {
  for (unsigned seed = 1; seed <= seed_count(device()) / 2 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const TensorList compiled = run(seed, device(), true, {CompileOptions()});
    expect_alike(compiled, run(seed, device(), true, {}), seed % 2 == 0 ? 0.1 : 1e-3);
    expect_alike(compiled, run(seed, device(), true, {CompileOptions()}), -1);
  }
}

TEST_P(RandomPrograms, WithoutRewritingTheyGiveTheEagerBits) {
  for (unsigned seed = 1; seed <= seed_count(device()) / 2 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    expect_alike(run(seed, device(), true, {CompileOptions{.rewrite = false}}), run(seed, device(), true, {}), -1);
  }
}

TEST_P(RandomPrograms, FixedOnesGiveTheEagerValues) {
  for (unsigned seed = 1; seed <= seed_count(device()) / 2 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    expect_alike(run(seed, device(), false, {CompileOptions{.fixed = true}}), run(seed, device(), false, {}), 0);
  }
}

TEST_P(RandomPrograms, HostStateThatChangesIsFollowed) {
  for (unsigned seed = 1; seed <= seed_count(device()) / 2 && !HasFailure(); ++seed) {
    for (const bool learns_outside : {false, true}) {
      SCOPED_TRACE(testing::Message() << "seed " << seed << ", learns outside " << learns_outside);
      expect_alike(run(seed, device(), false, {CompileOptions(), true, learns_outside}),
                   run(seed, device(), false, {{}, true, learns_outside}), 0);
    }
  }
}

}  // namespace
}  // namespace kiln::test
