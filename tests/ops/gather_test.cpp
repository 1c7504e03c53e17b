// gather, scatter_add, one_hot and embedding.
#include "support/places.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Gather);
KILN_DEVICE_SUITE(Embedding);

/// For each element of the index, the one of `shape` that it names.
std::vector<int64_t> targets_of(const Shape& shape, int64_t dim, const Tensor& index) {
  const auto entries = index.to_vector<int64_t>();
  std::vector<int64_t> targets;
  for_each_place(index.shape(), [&](Shape place) {
    place[dim] = entries[targets.size()];
    targets.push_back(number_of(place, shape));
  });
  return targets;
}

void check_scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& source) {
  SCOPED_TRACE(::testing::Message() << x.shape() << " along " << dim << " by " << index.shape());
  const auto targets = targets_of(x.shape(), dim, index);
  const auto added = source.to_vector<double>();
  auto sums = x.to_vector<double>();
  size_t i = 0;
  for_each_place(index.shape(),
                 [&](const Shape& place) { sums[targets[i++]] += added[number_of(place, source.shape())]; });
  const Tensor wanted = tensor(sums, x.shape()).to(x.dtype());
  EXPECT_TRUE(has_same_bits(scatter_add(x, dim, index, source), wanted));
}

TEST_P(Gather, AndScatterAddAgreeWithLoops) {
  RandomCases cases(1);
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const Shape shape = random_shape(cases);
    const int64_t dim = cases.below(shape.rank());
    Shape picked = shape;
    for (int64_t& size : picked) size -= cases.below(5) == 0 ? size / 2 : 0;
    picked[dim] = cases.below(20);
    Shape larger = picked;
    larger[-1] += cases.below(2);
    const TensorOptions options = on_device(random_numeric_dtype(cases));
    const Tensor x = cases.layout_of(randint(0, 200, shape, options));
    Tensor index = cases.layout_of(randint(0, shape[dim], picked, on_device(i % 2 == 0 ? DType::i64 : DType::i32)));
    if (i % 5 == 0) index = index.slice(-1, 0, 1).expand(picked);
    SCOPED_TRACE(::testing::Message() << "case " << i << ", along " << dim << " by " << picked);
    expect_picks(
        x, [&](const Tensor& t) { return gather(t, dim, index); }, targets_of(shape, dim, index));
    check_scatter_add(x, dim, index, cases.layout_of(randint(0, 9, larger, options)));
  }
}

TEST_P(Gather, ScatterAddSumsLongRunsInAWiderType) {
  for (const Shape& shape : {Shape{1, 9001, 1}, Shape{2, 2500, 3}, Shape{2, 100, 37}}) {
    for (const DType dtype : {DType::bf16, DType::f64, DType::i64}) {
      const Tensor index = randint(0, 40, shape, on_device(DType::i64));
      index.slice(1, 0, INT64_MAX, 2).fill_(17);
      check_scatter_add(ones({shape[0], 41, shape[2]}, on_device(dtype)), 1, index,
                        randint(0, 3, shape, on_device(dtype)));
    }
  }
  const Tensor index = zeros({1 << 18}, on_device(DType::i64)), source = randn(index.shape(), on_device());
  const Tensor total = scatter_add(floats({0}), 0, index, source);
  EXPECT_TRUE(has_values(total, {sum(source.to(DType::f64)).item<double>()}, 1e-3));
  EXPECT_TRUE(has_same_bits(total, scatter_add(floats({0}), 0, index, source)));
}

TEST_P(Gather, ScatterAddKeepsNanToItsPlaceAndDifferentiatesWithASmallIndex) {
  EXPECT_TRUE(has_values(scatter_add(floats({1, 2, 3}), 0, indices({0, 2, 0}), floats({NAN, 4, 1})), {NAN, 2, 7}));
  const Tensor index = indices({1, 1, 0}).view({1, 3, 1});
  const auto leaf = [&](const Shape& shape) { return randn(shape, on_device(DType::f64)).requires_grad_(); };
  EXPECT_TRUE(gradcheck([&](const Tensor& x, const Tensor& source) { return scatter_add(x, 1, index, source); },
                        {leaf({2, 2, 2}), leaf({1, 4, 2})}));
}

TEST_P(Gather, TakesScalars) {
  const Tensor x = floats({5}, {}), first = indices({0}).view({});
  EXPECT_TRUE(has_same_bits(gather(x, 0, first), x));
  EXPECT_TRUE(has_same_bits(scatter_add(x, -1, first, x), x * 2));
}

TEST_P(Gather, ReportsBadIndicesAndShapes) {
  const Tensor x = zeros({2, 3}, on_device()), index = indices({0, 1, 3, 2}).view({2, 2});
  EXPECT_TRUE(fails_with([&] { gather(x, 1, index); }, {"gather: index 3 at position 2 is outside [0, 3)"}));
  EXPECT_TRUE(fails_with([&] { scatter_add(x, 1, index - 1, x); }, {"scatter_add: index -1 at position 0"}));
  EXPECT_TRUE(fails_with([&] { gather(x, 0, x); }, {"gather: ", "i64 or i32", "f32"}));
  EXPECT_TRUE(fails_with([&] { gather(x, 0, index.view({4})); }, {"gather: ", "[4]", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { gather(x, 0, index.view({1, 4})); }, {"gather: ", "larger", "dimension 1"}));
  EXPECT_TRUE(fails_with([&] { scatter_add(x, 1, index, index); }, {"scatter_add: ", "f32", "i64"}));
  EXPECT_TRUE(has_values(gather(x + 1, 1, index * 0), {1, 1, 1, 1}));
}

TEST_P(Embedding, OneHotMarksEachIndex) {
  EXPECT_TRUE(has_same_bits(one_hot(indices({2, 0}).to(DType::i32), 3), indices({0, 0, 1, 1, 0, 0}).view({2, 3})));
  EXPECT_EQ(one_hot(indices({}), 4).shape(), (Shape{0, 4}));
  EXPECT_TRUE(fails_with([&] { one_hot(indices({0, 3}), 3); }, {"one_hot: index 3 at position 1 is outside [0, 3)"}));
  EXPECT_TRUE(fails_with([&] { one_hot(indices({0}), -1); }, {"one_hot: ", "num_classes", "-1"}));
}

TEST_P(Embedding, PicksRowsForIndicesOfAnyShape) {
  for (const Shape& shape : {Shape{}, Shape{2, 0}, Shape{3, 50}}) {
    const Tensor tokens = scattered(randint(0, 11, shape, on_device(DType::i64)));
    std::vector<int64_t> sources;
    for (const int64_t token : tokens.to_vector<int64_t>()) {
      for (int64_t column = 0; column < 8; ++column) sources.push_back(token * 8 + column);
    }
    const Tensor weight = randn({11, 8}, on_device(DType::bf16));
    expect_picks(
        weight, [&](const Tensor& w) { return embedding(tokens, w); }, sources);
    EXPECT_EQ(embedding(tokens, weight).shape().slice(0, shape.rank()), shape);
  }
}

TEST_P(Embedding, GivesThePaddingRowNoGradient) {
  const Tensor weight = floats({1, 2, 3}, {3, 1}).requires_grad_();
  const Tensor rows = embedding(indices({2, 0, 2, 0}), weight, {.padding_idx = -1});
  EXPECT_TRUE(has_values(rows, {3, 1, 3, 1}));
  rows.backward(floats({NAN, 1, 2, 4}, {4, 1}));
  EXPECT_TRUE(has_values(weight.grad(), {5, 0, 0}));
  EXPECT_TRUE(
      fails_with([&] { embedding(indices({0}), weight, {.padding_idx = 3}); }, {"embedding: ", "padding_idx 3"}));
  EXPECT_TRUE(fails_with([&] { embedding(indices({0, 7}), weight); }, {"embedding: index 7 at position 1"}));
  EXPECT_TRUE(fails_with([&] { embedding(weight, indices({0})); }, {"embedding: ", "[rows, width]"}));
}

}  // namespace
}  // namespace kiln::test
