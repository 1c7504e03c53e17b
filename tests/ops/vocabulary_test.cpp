// What the comparisons with PyTorch cannot see: C++ forms, signs of zero, second derivatives, messages and costs.
#include <cmath>
#include <numbers>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Vocabulary);

TEST_P(Vocabulary, ShortFormsOfCpp) {
  EXPECT_TRUE(has_same_bits(tensor({1.F, 2.F}), tensor<float>({1, 2})));
  EXPECT_TRUE(has_same_bits(tensor({1, 2.5}), tensor<float>({1, 2.5})));
  EXPECT_TRUE(has_same_bits(tensor({INT64_MAX, 2}), tensor<int64_t>({INT64_MAX, 2})));
  EXPECT_TRUE(has_same_bits(tensor({true, false}), tensor<bool>({true, false})));
  EXPECT_EQ(tensor({0.1}, on_device(DType::f64)).item<double>(), 0.1);

  const Tensor x = tensor({1, 2, 3, 4, 5, 6}, {2, 1, 3}, on_device());
  EXPECT_TRUE(has_same_bits(x.squeeze().t(), floats({1, 4, 2, 5, 3, 6}, {3, 2})));
  EXPECT_TRUE(fails_with([&] { x.t(); }, {"[2, 1, 3]", "transpose"}));
  EXPECT_EQ(x.to({.dtype = DType::f16}).device(), device());
  EXPECT_EQ(x.to({.device = Device::cpu()}).dtype(), DType::f32);
  EXPECT_TRUE(has_same_bits(tensor({7}).to(x.options()), floats({7})));
  x[0].zero_();
  EXPECT_TRUE(has_values(x, {0, 0, 0, 4, 5, 6}));
  EXPECT_TRUE(has_values(((indices({5, -6}) << 2 | 1) ^ ~indices({0, 0})) % 7, {6, 1}));
}

TEST_P(Vocabulary, ZerosKeepTheirSigns) {
  const Tensor x = floats({-0.0, -0.25, -0.5, 0.5, -2});
  EXPECT_TRUE(has_same_bits(round(x), floats({-0.0, -0.0, -0.0, 0, -2})));
  EXPECT_TRUE(has_same_bits(ceil(x), floats({-0.0, -0.0, -0.0, 1, -2})));
  EXPECT_TRUE(has_same_bits(sign(x), floats({0, -1, -1, 1, -1})));
  EXPECT_TRUE(has_same_bits(x % 1, floats({-0.0, 0.75, 0.5, 0.5, -0.0})));
  EXPECT_TRUE(has_values(atan2(floats({0, -0.0}), floats({-1, -1})), {std::numbers::pi, -std::numbers::pi}));
}

TEST(CpuVocabulary, ExpInF64AndRemainderInF32AreAsExactAsTheCLibrarys) {
  manual_seed(1);
  const Tensor x = cat({linspace(-750, 712, 3001, {DType::f64}), randn({999}, {DType::f64}), tensor<double>({0})});
  const std::vector<double> inputs = x.to_vector<double>(), powers = exp(x).to_vector<double>();
  for (size_t i = 0; i < inputs.size(); ++i) ASSERT_DOUBLE_EQ(powers[i], std::exp(inputs[i])) << inputs[i];

  const Tensor a = exp(randn({4000}) * 9), b = exp(randn({4000}) * 9);
  EXPECT_TRUE(has_same_bits(a % b, (a.to(DType::f64) % b.to(DType::f64)).to(DType::f32)));
}

TEST_P(Vocabulary, ComposedOpsHaveGradientsOfBothOrders) {
  const auto function = [](const TensorList& in) -> TensorList {
    const Tensor &a = in[0], &b = in[1];
    return {glu(a) * logsigmoid(b.slice(1, 2)),
            repeat(square(a), {2, 1, 2}),
            repeat_interleave(reciprocal(b * b + 1), indices({2, 0, 1}), 0),
            roll(a * b, {1, -1}, {0, 1}),
            diag(a[0] * b[1], -1),
            outer(a[0], b[0]) * meshgrid({a[1], b[1]})[1],
            einsum("ij,kj,kl->li", {a, b, a}),
            normalize(a) * masked_select(b, floats({0, 1, 0}, {3, 1}) > 0),
            cosine_similarity(a, b),
            cdist(a, b),
            cdist(a, b, {.compute_mode = CdistMode::use_mm_for_euclid_dist})};
  };
  const TensorList inputs = {randn({3, 4}, on_device(DType::f64)).requires_grad_(),
                             randn({3, 4}, on_device(DType::f64)).requires_grad_()};
  EXPECT_TRUE(gradcheck(function, inputs));
  EXPECT_TRUE(gradgradcheck(function, inputs));
}

TEST_P(Vocabulary, BadArgumentsAreNamed) {
  const Tensor x = zeros({2, 3}, on_device());
  EXPECT_TRUE(fails_with([&] { einsum("ij,jk", {x, x}); }, {"einsum", "ij,jk", "[2, 3]", "size 3"}));
  EXPECT_TRUE(fails_with([&] { einsum("ijk", {x}); }, {"\"ijk\"", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { einsum("i.j", {x}); }, {"'.'"}));
  EXPECT_TRUE(fails_with([&] { einsum("ij->k", {x}); }, {"'k'"}));
  EXPECT_TRUE(fails_with([&] { einsum("ij,ij", {x}); }, {"2 operands but got 1"}));
  EXPECT_TRUE(fails_with([&] { glu(x); }, {"glu", "[2, 3]"}));
  EXPECT_TRUE(fails_with([&] { repeat(x, {2}); }, {"repeat", "[2, 3]", "[2]"}));
  EXPECT_TRUE(fails_with([&] { repeat_interleave(x, indices({1, -1}), 0); }, {"-1 times"}));
  EXPECT_TRUE(fails_with([&] { x & 1; }, {"bitwise_and", "f32"}));
  EXPECT_TRUE(fails_with([&] { indices({1}) % 0; }, {"remainder", "0"}));
}

TEST_P(Vocabulary, AKeyCopiesOnlyWhatItPicks) {
  const Tensor buffer = zeros({4000, 64}, on_device()), part = buffer.slice(1, 1), rows = indices({3, -1, 3});
  const size_t before = memory_stats(device()).allocated_bytes;
  reset_peak_memory(device());
  index_put_(part, {rows}, floats({1, 2, 3}, {3, 1}));
  const Tensor picked = index(part, {rows}), crossed = index(part.t(), {indices({0, 1, 2}), rows});
  EXPECT_LT(memory_stats(device()).peak_allocated_bytes - before, buffer.nbytes() / 20);
  EXPECT_TRUE(has_values(mean(picked, 1), {3, 2, 3}));
  EXPECT_TRUE(has_values(crossed, {3, 2, 3}));
  EXPECT_TRUE(has_values(sum(buffer), {5 * 63}));
}

TEST_P(Vocabulary, OfManyRepeatedIndicesTheLastCounts) {
  const Tensor places = randint(0, 700, {3000}, on_device(DType::i64)), buffer = full({700}, -1, on_device());
  index_put_(buffer, {places}, arange(3000, on_device()));
  std::vector<double> wanted(700, -1);
  int entry = 0;
  for (const int64_t place : places.to_vector<int64_t>()) wanted[place] = entry++;
  EXPECT_TRUE(has_values(buffer, wanted, 0));
}

TEST(CpuVocabulary, ShortRowsGiveWhatLongOnesDo) {
  manual_seed(1);
  for (const Shape& shape : {Shape{700, 3}, Shape{3, 211, 2, 5}, Shape{9, 40, 31}, Shape{70, 127}, Shape{70000, 2}}) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f64, DType::i32}) {
      Shape thin = shape;
      thin[shape.rank() - 2] = 1;
      const Tensor a = (randn(shape) * 9).to(dtype), b = (randn(thin) * 9).to(dtype);
      const std::vector<double> left = a.to_vector<double>(), right = b.expand(shape).to_vector<double>();
      std::vector<double> wanted(left.size());
      for (size_t i = 0; i < left.size(); ++i) wanted[i] = std::max(left[i], right[i]);
      EXPECT_TRUE(has_values(maximum(a, b), wanted, 0)) << shape << ' ' << dtype;
      const Tensor gapped = scattered(a);
      gapped += b;
      EXPECT_TRUE(has_same_bits(gapped, a + b)) << shape << ' ' << dtype;
    }
  }
}

}  // namespace
}  // namespace kiln::test
