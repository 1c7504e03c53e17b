#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/places.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Topk);

/// Holds topk along the last dimension to a stable sort.
void check_rows(const Tensor& x, int64_t k, bool largest) {
  SCOPED_TRACE(::testing::Message() << k << (largest ? " largest of " : " smallest of ") << x.dtype() << x.shape());
  const auto values = x.to_vector<double>();
  std::vector<double> best, places;
  std::vector<int64_t> order(x.size(-1));
  for (auto row = values.begin(); row != values.end(); row += x.size(-1)) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return largest ? row[a] > row[b] : row[a] < row[b]; });
    for (int64_t i = 0; i < k; ++i) {
      places.push_back(static_cast<double>(order[i]));
      best.push_back(row[order[i]]);
    }
  }
  const ValuesAndIndices found = topk(x, k, {.largest = largest});
  EXPECT_TRUE(has_values(found.indices, places, 0));
  EXPECT_TRUE(has_values(found.values, best, 0));
}

TEST_P(Topk, AgreesWithAStableSort) {
  RandomCases cases(1);
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const int64_t length = 1 + cases.below(int64_t{1} << cases.below(13));
    const Tensor x =
        (randn({1 + cases.below(length < 99 ? 300 : 3), length}, on_device()) * 20).to(static_cast<DType>(i % 8));
    check_rows(cases.layout_of(x), cases.below(3) == 0 ? length : cases.below(length + 1), cases.below(2) == 0);
  }
}

TEST_P(Topk, SelectsAFewOfManyInAnyOrder) {
  RandomCases cases(2);
  for (int i = 0; i < case_count(40, 1000); ++i) {
    const int64_t length = 64 + cases.below(int64_t{2} << cases.below(15));
    const Tensor x = (randn({1 + cases.below(length < 999 ? 70 : 3), length}, on_device()) * 20);
    const Tensor rising = x + arange(length, on_device());
    check_rows((i % 3 == 0 ? rising : x).to(static_cast<DType>(i % 8)), 1 + cases.below(32), cases.below(2) == 0);
  }
  check_rows(randn({1100, 2500}, on_device()), 3, true);
}

TEST_P(Topk, TakesLongRows) {
  check_rows(randn({2, 100003}, on_device()), 50, true);
  check_rows(randn({70001}, on_device(DType::bf16)), 70001, true);
  check_rows(randn({2, 8193}, on_device(DType::f64)), 1500, false);
}

TEST_P(Topk, OrdersSpecialValues) {
  for (const DType dtype : {DType::f64, DType::f16}) {
    const Tensor x = floats({-0.0, NAN, -INFINITY, 0, INFINITY, -NAN, -0.0}, {7}, dtype);
    EXPECT_TRUE(has_values(topk(x, 7).indices, {1, 5, 4, 0, 3, 6, 2})) << dtype;
    EXPECT_TRUE(has_values(topk(x, 7, {.largest = false}).indices, {2, 0, 3, 6, 4, 1, 5})) << dtype;
  }
  EXPECT_TRUE(has_values(topk(indices({INT64_MAX - 1, INT64_MIN, INT64_MAX}), 3).indices, {2, 0, 1}));
}

TEST_P(Topk, WorksAlongAnyDimensionWithAGradient) {
  const auto best_two = [](const Tensor& x) { return topk(x, 2, {.dim = 0}).values; };
  expect_picks(floats({1, 6, 5, 2, 3, 4}, {3, 2}), best_two, {2, 1, 4, 5});
  EXPECT_TRUE(has_same_bits(topk(floats({3}, {}), 1).values, floats({3}, {})));
  EXPECT_EQ(topk(zeros({0, 4}, on_device()), 2).indices.shape(), (Shape{0, 2}));
  EXPECT_TRUE(fails_with([&] { topk(floats({1, 2}), 3); }, {"topk: ", "k is 3", "[2]"}));
}

}  // namespace
}  // namespace kiln::test
