// index_add, scatter and index_put, and indices that are expanded.
#include "support/places.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(IndexAdd);
KILN_DEVICE_SUITE(Scatter);

/// `x` with each element of the source added to its place, or put there, one after another.
Tensor scattered_by_loops(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source, bool adds) {
  const auto entries = index.to_vector<int64_t>();
  const auto terms = source.to_vector<double>();
  auto values = x.to_vector<double>();
  size_t i = 0;
  for_each_place(index.shape(), [&](Shape place) {
    place[dim] = entries[i];
    double& value = values[number_of(place, x.shape())];
    value = (adds ? value : 0) + terms[i++];
  });
  return tensor(values, x.shape()).to(x.dtype());
}

/// Of x [outer, rows, inner], with small integers, whose sums are exact in any order.
void check_index_add(const Shape& shape, const Tensor& index, DType dtype) {
  SCOPED_TRACE(::testing::Message() << index.numel() << " entries into " << shape << ' ' << dtype);
  const TensorOptions options{dtype, index.device()};
  const Tensor x = randint(0, 9, shape, options), source = randint(0, 3, {shape[0], index.numel(), shape[2]}, options);
  EXPECT_TRUE(has_same_bits(index_add(x, 1, index, source),
                            scattered_by_loops(x, 1, index.unsqueeze(1).expand(source.shape()), source, true)));
}

TEST_P(IndexAdd, AgreesWithLoopsOnRandomCases) {
  RandomCases cases(1);
  constexpr int64_t widths[] = {1, 1, 3, 8, 24, 136};
  for (int i = 0; i < case_count(40, 2000); ++i) {
    const int64_t inner = widths[cases.below(6)], rows = 1 + cases.below(int64_t{2} << cases.below(inner > 3 ? 6 : 12));
    const int64_t count = cases.below(int64_t{2} << cases.below(8));
    const Tensor index = randint(0, rows, {count}, on_device(i % 2 == 0 ? DType::i64 : DType::i32));
    check_index_add({1 + cases.below(3), rows, inner}, cases.layout_of(index), random_numeric_dtype(cases));
  }
}

TEST_P(IndexAdd, TakesCrowdedRowsAndLongIndices) {
  const auto skewed = [&](int64_t rows, int64_t count) {
    return (pow(rand({count}, on_device()), 8) * (rows - 1)).to(DType::i64);
  };
  check_index_add({1, 70000, 1}, skewed(70000, 40000), DType::f32);
  check_index_add({1, 9000, 4}, skewed(9000, 900), DType::f32);
  check_index_add({1, 300, 1}, skewed(300, 600001), DType::i32);
  check_index_add({2, 50, 8}, skewed(50, 3001), DType::bf16);
  check_index_add({1, 3, 1100}, skewed(3, 140), DType::f32);
  check_index_add({1, 9, 2}, full({5000}, 8, on_device(DType::i64)), DType::i64);
}

TEST_P(IndexAdd, HasTheSameBitsWithAnyNumberOfThreads) {
  const Tensor index = randint(0, 10, {9000}, on_device(DType::i64)), source = randn({9000, 24}, on_device());
  const Tensor x = randn({12, 24}, on_device());
  const int before = num_threads();
  set_num_threads(1);
  const Tensor alone = index_add(x, 0, index, source);
  set_num_threads(3);
  EXPECT_TRUE(has_same_bits(index_add(x, 0, index, source), alone));
  set_num_threads(before);
}

TEST_P(IndexAdd, ScalesTheSourceAndKeepsNanToItsRow) {
  EXPECT_TRUE(has_values(index_add(floats({1, 2, 3}), 0, indices({0, 2, 0}), floats({NAN, 4, 1}), {.alpha = -2}),
                         {NAN, 2, -5}));
  EXPECT_TRUE(has_values(index_add(floats({1}, {}), 0, indices({0}), floats({4}, {})), {5}));
}

TEST_P(IndexAdd, ReportsBadArguments) {
  const Tensor x = zeros({3, 2}, on_device()), index = indices({0, 3, 1});
  EXPECT_TRUE(fails_with([&] { index_add(x, 0, index, x); }, {"index_add: index 3 at position 1 is outside [0, 3)"}));
  EXPECT_TRUE(fails_with([&] { index_add(x, 0, -index, x); }, {"index_add: index -3 at position 1"}));
  EXPECT_TRUE(fails_with([&] { index_add(x, 1, index, x); }, {"index_add: ", "[3]", "[2] entries"}));
  EXPECT_TRUE(fails_with([&] { index_add(x, 0, index, x.slice(1, 1)); }, {"index_add: ", "[3, 2]", "[3, 1]"}));
  EXPECT_TRUE(fails_with([&] { index_add(x, 0, index, x.to(DType::f64)); }, {"index_add: ", "f32", "f64"}));
  EXPECT_TRUE(fails_with([&] { index_add(x, 0, x.select(1, 0), x); }, {"index_add: ", "i64 or i32"}));
}

TEST_P(Scatter, AgreesWithLoopsForAnyExpansionOfTheIndex) {
  RandomCases cases(2);
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const Shape shape = random_shape(cases);
    const auto dim = static_cast<int>(cases.below(shape.rank()));
    Shape picked = shape, distinct = shape;
    for (int64_t& size : distinct) size = cases.below(2) == 0 ? 1 : size;
    distinct[dim] = picked[dim] = i % 10 == 0 ? 260 : cases.below(24);
    SCOPED_TRACE(::testing::Message() << shape << " along " << dim << " by " << distinct);
    const TensorOptions options = on_device(random_numeric_dtype(cases));
    const Tensor x = cases.layout_of(randint(0, 99, shape, options));
    const Tensor source = cases.layout_of(randint(0, 9, picked, options));
    const Tensor index = cases.layout_of(randint(0, shape[dim], distinct, on_device(DType::i64))).expand(picked);
    EXPECT_TRUE(has_same_bits(gather(x, dim, index), gather(x, dim, index.contiguous())));
    EXPECT_TRUE(has_same_bits(scatter_add(x, dim, index, source), scattered_by_loops(x, dim, index, source, true)));
    EXPECT_TRUE(has_same_bits(scatter(x, dim, index, source), scattered_by_loops(x, dim, index, source, false)));
  }
}

TEST_P(Scatter, NeverCopiesALongExpandedIndex) {
  const Tensor x = randn({2, 5, 8}, on_device()).requires_grad_();
  const Tensor index = randint(0, 5, {2, 300, 1}, on_device(DType::i64)).expand({2, 300, 8});
  const KernelLog log;
  grad(gather(x, 1, index), {x}, {.grad_outputs = {randn(index.shape(), on_device())}});
  EXPECT_EQ(log.count("index_add"), 1);
  EXPECT_EQ(log.count("copy"), 0);
}

TEST_P(Scatter, GivesAGradientOnlyToWhatIsLeft) {
  const Tensor x = floats({1, 2, 3}).requires_grad_(), source = floats({4, 5, 6}).requires_grad_();
  const Tensor y = scatter(x, 0, indices({2, 0, 2}), source);
  EXPECT_TRUE(has_values(y, {5, 2, 6}));
  y.backward(floats({10, 20, 30}));
  EXPECT_TRUE(has_values(x.grad(), {0, 20, 0}));
  EXPECT_TRUE(has_values(source.grad(), {0, 10, 30}));
  EXPECT_TRUE(has_values(scatter(x, 0, indices({1}), -1), {1, -1, 3}));
  EXPECT_TRUE(fails_with([&] { scatter(x, 0, indices({1, 3}), 0); }, {"scatter: index 3 at position 1"}));
}

TEST_P(Scatter, IndexPutWritesOrAdds) {
  const Tensor x = zeros({2, 3}, on_device()), values = floats({1, 2, 4});
  const TensorList places = {indices({1, 0, -1}), indices({2, 0, 2})};
  EXPECT_TRUE(has_values(index_put(x, places, values), {2, 0, 0, 0, 0, 4}));
  EXPECT_TRUE(has_values(index_put(x, places, values, true), {2, 0, 0, 0, 0, 5}));
  EXPECT_TRUE(has_values(index_put(x, {indices({0, 1}) > 0}, values), {0, 0, 0, 1, 2, 4}));
  EXPECT_TRUE(fails_with(
      [&] {
        index_put(x, {indices({0}), indices({3})}, floats({1}));
      },
      {"index 3 at position 0 is outside"}));
  EXPECT_TRUE(fails_with([&] { index_put(x, places, floats({1, 2})); }, {"index_put", "[2]", "[3]"}));
  const auto leaf = [&](const Shape& shape) { return randn(shape, on_device(DType::f64)).requires_grad_(); };
  for (const bool accumulate : {false, true}) {
    const auto put = [&](const Tensor& t, const Tensor& v) { return index_put(t, places, v, accumulate); };
    EXPECT_TRUE(gradcheck(put, {leaf({2, 3, 2}), leaf({3, 1})}));
    EXPECT_TRUE(gradgradcheck(put, {leaf({2, 3, 2}), leaf({3, 1})}));
  }
}

}  // namespace
}  // namespace kiln::test
