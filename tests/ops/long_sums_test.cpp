// Sums of very many terms. Equal terms are the worst case, since all their rounding errors lean the same way.
#include <cmath>

#include "support/fused_products.h"

namespace kiln::test {
namespace {

constexpr double tenth = 0.1F;

Tensor tenths(const Shape& shape) { return full(shape, tenth); }

::testing::AssertionResult is_everywhere(const Tensor& actual, double wanted) {
  return is_close(actual.to(DType::f64) / wanted, ones(actual.shape()), 4e-6);
}

TEST(LongSums, CountEveryTermInEachDtypeAndLength) {
  for (const DType dtype : {DType::boolean, DType::u8, DType::i32, DType::i64, DType::f64, DType::f32}) {
    for (const int64_t length : {7, 8, 31, 32, 40, 1000, 100000})
      EXPECT_EQ(sum(ones({length}, {dtype})).item<int64_t>(), length) << dtype;
  }
}

TEST(LongSums, InProductsWithAVector) {
  constexpr int64_t k = 3000001;
  const Tensor vector = ones({k}), wide = tenths({5, k}), tall = wide.view({k, 5});
  EXPECT_TRUE(is_everywhere(matmul(wide[0], vector), k * tenth));
  EXPECT_TRUE(is_everywhere(matmul(wide, vector), k * tenth));
  EXPECT_TRUE(is_everywhere(matmul(vector, tall), k * tenth));
  EXPECT_TRUE(is_everywhere(matmul(wide, tall.select(1, 0)), k * tenth * tenth));
  EXPECT_TRUE(is_everywhere(matmul(tall.select(1, 1), tall.select(1, 0)), k * tenth * tenth));
}

TEST(LongSums, VectorProductsMatchF64InEachLayout) {
  manual_seed(0);
  const auto numbers = [](int64_t rows, int64_t columns, bool is_transposed) {
    return is_transposed ? randint(-3, 4, {2, columns, rows + 1}).to(DType::f32).slice(2, 1).transpose(1, 2)
                         : randint(-3, 4, {2, rows, columns + 1}).to(DType::f32).slice(2, 1);
  };
  for (const auto& [length, k] : {std::pair{1, 1}, {1, 37}, {7, 15}, {21, 4100}, {2100, 19}, {3, 1}}) {
    for (int choice = 0; choice < 8; ++choice) {
      const int64_t m = (choice & 1) != 0 ? length : 1, n = length / m;
      const Tensor a = numbers(m, k, (choice & 2) != 0), b = numbers(k, n, (choice & 4) != 0);
      EXPECT_TRUE(is_close(matmul(a, b), matmul(a.to(DType::f64), b.to(DType::f64)), 0)) << a.shape() << b.shape();
    }
  }
}

TEST(LongSums, InMatrixProductsAndTheirEpilogues) {
  for (const int64_t k : {128 * 256, 128 * 256 + 1, 256 * 256 + 1, 3000001}) {
    const Tensor a = tenths({2, k}), b = ones({k, 3});
    EXPECT_TRUE(is_everywhere(matmul(a, b), k * tenth));
    const FusedProducts fused(a, b, tensor<double>({-0.2, -0.05, 0}).to(DType::f32) * k, ones({3}));
    EXPECT_TRUE(is_everywhere(fused.row_sums, k * tenth));
    EXPECT_TRUE(has_values(fused.rectified / k, {0, 0.05, 0.1, 0, 0.05, 0.1}, 1e-6));
  }
}

TEST(LongSums, KeepAnInfinity) {
  const Tensor a = tenths({2, 300000});
  a.select(1, 5).fill_(HUGE_VAL);
  EXPECT_TRUE(has_values(matmul(a, ones({300000})), {HUGE_VAL, HUGE_VAL}));
  EXPECT_TRUE(has_values(matmul(a, -ones({300000, 2}))[0], {-HUGE_VAL, -HUGE_VAL}));
}

TEST(LongSums, InAConvolution) {
  for (const Shape& shape : {Shape{100000, 1, 2, 2}, Shape{1, 1, 1, 400001}, Shape{1, 1, 700, 600}}) {
    for (const int64_t filters : {1, 32}) {
      const Tensor weight = ones({filters, 1, 1, 1}).requires_grad_();
      const Tensor gradient = grad(sum(conv2d(tenths(shape), weight)), {weight})[0];
      EXPECT_TRUE(is_everywhere(gradient, static_cast<double>(shape.numel()) * tenth)) << shape << filters;
    }
  }
  EXPECT_TRUE(has_values(conv1d(tenths({1, 100000}), ones({1, 1, 100000})), {100000 * tenth}, 2e-5));
}

TEST(LongSums, InTheGradientsOfEmbeddingsAndNorms) {
  constexpr int64_t rows = 1000000;
  const Tensor table = zeros({1, 2}).requires_grad_(), bias = zeros({2}).requires_grad_();
  const GradOptions upstream{.grad_outputs = {tenths({rows, 2})}};
  EXPECT_TRUE(is_everywhere(grad(embedding(zeros({rows}, {DType::i64}), table), {table}, upstream)[0], rows * tenth));
  EXPECT_TRUE(
      is_everywhere(grad(layer_norm(randn({rows, 2}), {2}, ones({2}), bias), {bias}, upstream)[0], rows * tenth));
}

TEST(LongSums, InAttention) {
  constexpr int64_t many = 200000;
  const Tensor over_keys = scaled_dot_product_attention(zeros({4, 1}), zeros({many, 1}), tenths({many, 1}));
  EXPECT_TRUE(is_everywhere(over_keys, tenth));
  const Tensor value = ones({1, 1}).requires_grad_();
  const Tensor out = scaled_dot_product_attention(zeros({many, 1}), zeros({1, 1}), value);
  EXPECT_TRUE(is_everywhere(grad(sum(out * tenth), {value})[0], many * tenth));
}

KILN_DEVICE_SUITE(LongAverages);

TEST_P(LongAverages, OfALargeWindow) {
  for (const Shape& shape : {Shape{1, 1, 300, 1100}, Shape{1, 1, 100000, 2}}) {
    EXPECT_TRUE(is_everywhere(avg_pool2d(tenths(shape).to(device()), {shape[2], shape[3]}), tenth)) << shape;
  }
}

}  // namespace
}  // namespace kiln::test
