#include <array>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(IndexSelect);

/// For each element of the result, its place in the table.
std::vector<int64_t> sources_of(const Shape& table, int dim, const Tensor& index) {
  const int64_t outer = table.slice(0, dim).numel(), inner = table.slice(dim + 1, table.rank()).numel();
  const auto rows = index.to_vector<int64_t>();
  std::vector<int64_t> sources;
  for (int64_t i = 0; i < outer; ++i) {
    for (const int64_t row : rows) {
      for (int64_t j = 0; j < inner; ++j) sources.push_back((i * table[dim] + row) * inner + j);
    }
  }
  return sources;
}

/// Checks the selection, and its gradient with small integers, whose sums are exact in any order.
void check_selection(const Tensor& table, int dim, const Tensor& index) {
  SCOPED_TRACE(::testing::Message() << table.shape() << " " << table.dtype() << " along " << dim << ", "
                                    << index.shape());
  const auto sources = sources_of(table.shape(), dim, index);
  const auto values = table.to_vector<double>();
  std::vector<double> selected(sources.size()), sums(values.size());
  for (size_t i = 0; i < sources.size(); ++i) selected[i] = values[sources[i]];
  const Tensor result = index_select(table, dim, index);
  EXPECT_TRUE(has_values(result, selected, 0));
  if (!is_floating(table.dtype())) return;

  const Tensor upstream = randint(-9, 10, result.shape(), result.options());
  const auto arriving = upstream.to_vector<double>();
  for (size_t i = 0; i < sources.size(); ++i) sums[sources[i]] += arriving[i];
  const Tensor leaf = table.detach().requires_grad_();
  index_select(leaf, dim, index).backward(upstream);
  EXPECT_TRUE(is_close(leaf.grad(), tensor(sums, table.shape()).to(table.dtype()), 0));
}

TEST_P(IndexSelect, AgreesWithLoopsOnRandomShapes) {
  std::mt19937 random(2);
  constexpr std::array dtypes = {DType::f64, DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8};
  constexpr std::array sizes = {1, 2, 3, 5, 8, 16};
  for (int i = 0; i < case_count(60, 2000); ++i) {
    Shape shape;
    for (auto rank = 1 + random() % 3; rank > 0; --rank) shape.push_back(sizes[random() % sizes.size()]);
    const auto dim = static_cast<int>(random() % shape.rank());
    Tensor table = randint(0, 200, {shape.numel() + 1}, on_device(dtypes[i % dtypes.size()]));
    table = table.slice(0, i % 2, i % 2 + shape.numel()).view(shape);
    const auto count = static_cast<int64_t>(random() % 20);
    const Tensor index = randint(0, shape[dim], {count}, on_device(random() % 2 == 0 ? DType::i64 : DType::i32));
    i % 5 == 0 ? check_selection(scattered(table), dim, scattered(index)) : check_selection(table, dim, index);
  }
}

TEST_P(IndexSelect, AddsUpCrowdedAndUnusedRows) {
  const Tensor index = randint(0, 700, {9000}, on_device(DType::i64));
  index.slice(0, 0, INT64_MAX, 3).fill_(511);
  check_selection(randn({1024, 4}, on_device()), 0, index);
  check_selection(randn({3, 1100}, on_device(DType::bf16)), 0, randint(0, 2, {150}, on_device(DType::i32)));
}

TEST_P(IndexSelect, GradientHasTheSameBitsEveryTime) {
  const Tensor index = randint(0, 10, {3000}, on_device(DType::i64)), upstream = randn({3000, 24}, on_device());
  const auto gradient = [&] {
    const Tensor table = zeros({10, 24}, on_device()).requires_grad_();
    index_select(table, 0, index).backward(upstream);
    return table.grad();
  };
  EXPECT_TRUE(has_same_bits(gradient(), gradient()));
}

TEST_P(IndexSelect, TakesScalars) {
  const Tensor zero = indices({0}).view({});
  EXPECT_TRUE(is_close(index_select(floats({1, 2, 3, 4}, {2, 2}), -1, zero), floats({1, 3}, {2, 1})));
  EXPECT_TRUE(is_close(index_select(floats({7}, {}), 0, zero), floats({7}, {})));
}

TEST_P(IndexSelect, ReportsAnIndexOutOfRangeAndStaysUsable) {
  const Tensor x = floats({1, 2, 3});
  EXPECT_TRUE(fails_with([&] { index_select(x, 0, indices({0, 17})); }, {"index_select", "17", "3"}));
  EXPECT_TRUE(fails_with([&] { index_select(x, 0, indices({-1})); }, {"index_select", "-1"}));
  EXPECT_TRUE(fails_with([&] { index_select(x.slice(0, 0, 0), 0, indices({0})); }, {"index_select", "0"}));
  EXPECT_TRUE(has_values(index_select(x, 0, indices({2, 0})), {3, 1}));
}

TEST_P(IndexSelect, RejectsBadArguments) {
  const Tensor x = floats({1, 2, 3});
  EXPECT_TRUE(fails_with([&] { index_select(x, 0, x); }, {"index_select", "i64 or i32", "f32"}));
  EXPECT_TRUE(fails_with([&] { index_select(x, 0, indices({0}).view({1, 1})); }, {"index_select", "[1, 1]"}));
  EXPECT_TRUE(fails_with([&] { index_select(x, 1, indices({0})); }, {"index_select", "1"}));
  EXPECT_TRUE(fails_with([&] { index_select(x[0], 0, indices({0, 0})); }, {"index_select", "scalar", "2"}));
}

}  // namespace
}  // namespace kiln::test
