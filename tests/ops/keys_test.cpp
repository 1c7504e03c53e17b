// `index` and `index_put_`. tests/python/test_indexing.py compares them with NumPy on random keys.
#include "support/support.h"

namespace kiln::test {
namespace {

using namespace indexing;

KILN_DEVICE_SUITE(Keys);

TEST_P(Keys, IntegersAndSlicesGiveAView) {
  const Tensor x = arange(24, on_device()).view({2, 3, 4});
  const Tensor picked = index(x, {-1, None, Ellipsis, Slice{1, 100, 2}});
  EXPECT_TRUE(has_same_bits(picked, floats({13, 15, 17, 19, 21, 23}, {1, 3, 2})));
  picked.fill_(0);
  EXPECT_TRUE(has_values(index(x, {1, 0}), {12, 0, 14, 0}));
  EXPECT_FALSE(index(x, {Slice{}}).is_same(x));
}

TEST_P(Keys, TensorsAndMasksPickAndPassGradientsOn) {
  const Tensor x = arange(24, on_device()).view({2, 3, 4}).detach().requires_grad_();
  const Tensor apart = index(x, {indices({1, 1}), Slice{}, indices({-1, 0})});
  EXPECT_TRUE(has_same_bits(apart, floats({15, 19, 23, 12, 16, 20}, {2, 3})));
  EXPECT_TRUE(has_values(index(x, {(x > 10) & (x < 14)}), {11, 12, 13}));
  const Tensor row = floats({1, 2, 3}).requires_grad_();
  EXPECT_TRUE(has_values(grad(sum(index(row, {indices({2, 0, 2})})), {row})[0], {1, 0, 2}));
}

TEST_P(Keys, WritesBroadcastAndTheLastOfRepeatedIndicesCounts) {
  const Tensor x = zeros({2, 3}, on_device());
  index_put_(x, {Slice{}, indices({2, 0, 2})}, floats({1, 2, 3}));
  EXPECT_TRUE(has_values(x, {2, 0, 3, 2, 0, 3}));
  index_put_(x, {x == 0}, -1);
  index_put_(x, {1, Slice{1}}, 7);
  EXPECT_TRUE(has_values(x, {2, -1, 3, 2, 7, 7}));
}

TEST_P(Keys, AKeyThatDoesNotFitIsAnErrorAndWritesNothing) {
  const Tensor x = zeros({2, 3}, on_device());
  const std::vector<std::pair<std::vector<TensorIndex>, std::string_view>> cases = {
      {{Slice{}, -4}, "index -4"},
      {{0, 0, 0}, "too many"},
      {{Ellipsis, Ellipsis}, "only one"},
      {{Slice{.step = 0}}, "step"},
      {{floats({0})}, "f32"},
      {{indices({0, 1, 2}) > 0}, "mask"},
      {{indices({0, 1}), indices({0, 1, 2})}, "broadcast"},
  };
  for (const auto& bad : cases) {
    EXPECT_THROW(index(x, bad.first), IndexingError) << bad.second;
    EXPECT_TRUE(fails_with([&] { index_put_(x, bad.first, 1); }, {bad.second}));
  }
  EXPECT_TRUE(fails_with([&] { index_put_(x, {indices({0, 2})}, 1); }, {"index 2"}));
  EXPECT_FALSE(any(x).item<bool>());
}

}  // namespace
}  // namespace kiln::test
