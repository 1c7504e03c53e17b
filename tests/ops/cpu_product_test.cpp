// The CPU's f32 products across the edges of their tiles, blocks and threads' rectangles.
#include <array>
#include <cmath>
#include <random>

#include "support/fused_products.h"

namespace kiln::test {
namespace {

struct Sizes {
  int64_t m, n, k;
};

/// Of two matrices, by the definition and in f64.
Tensor reference(const Tensor& a, const Tensor& b) {
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  const auto left = a.to_vector<double>(), right = b.to_vector<double>();
  std::vector<double> sums(m * n);
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t term = 0; term < k; ++term) {
      for (int64_t j = 0; j < n; ++j) sums[row * n + j] += left[row * k + term] * right[term * n + j];
    }
  }
  return tensor(sums, {m, n}).to(DType::f32);
}

class CpuProduct : public ::testing::Test {
 protected:
  void TearDown() override { set_num_threads(threads_); }

  int64_t pick(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine_); }

  /// Small whole numbers, whose sums are exact, at any alignment and with NaNs between the lines.
  Tensor operand(Shape shape, bool is_transposed) {
    if (is_transposed) std::swap(shape[-1], shape[-2]);
    const int64_t before = pick(0, 1) * pick(1, 17);
    Shape padded = shape;
    padded[-1] += before;
    Tensor values = full(padded, NAN).slice(-1, before);
    values.copy_(randint(-3, 4, shape));
    return is_transposed ? values.transpose(-1, -2) : values;
  }

  void check_epilogues(Sizes sizes, bool a_transposed, bool b_transposed) {
    const auto [m, n, k] = sizes;
    const Tensor a = operand({m, k}, a_transposed), b = operand({k, n}, b_transposed);
    SCOPED_TRACE(::testing::Message() << m << " x " << n << " x " << k << " with strides " << a.strides() << " and "
                                      << b.strides() << " on " << num_threads() << " threads");
    const Tensor exact = reference(a, b), bias = operand({1, n}, false).view({n}), y = relu(randn({m, n}));
    const FusedProducts fused(a, b, bias, y);
    EXPECT_TRUE(is_close(fused.rectified, relu(exact + bias), 0));
    EXPECT_TRUE(is_close(fused.scaled, exact * y, 0));
    EXPECT_TRUE(is_close(fused.product, exact, 0));
    EXPECT_TRUE(is_close(fused.row_sums, reference(a, ones({k, 1})).view({m}), 0));
  }

 private:
  int threads_ = num_threads();
  std::mt19937 engine_{1};
};

TEST_F(CpuProduct, AgreesWithTheDefinitionOnRandomSizes) {
  const auto size = [&] { return std::array{pick(2, 13), pick(2, 70), 16 * pick(1, 8), pick(90, 290)}[pick(0, 3)]; };
  for (int i = 0; i < 80; ++i) check_epilogues({size(), size(), size()}, i % 2 == 1, i % 4 >= 2);
}

TEST_F(CpuProduct, AgreesWithTheDefinitionAtTrainingShapes) {
  check_epilogues({256, 256, 784}, false, true);
  check_epilogues({256, 784, 256}, true, false);
  check_epilogues({256, 10, 256}, false, true);
  check_epilogues({10, 256, 256}, true, false);
  check_epilogues({256, 256, 10}, false, false);
  check_epilogues({13, 2100, 20}, true, true);
}

TEST_F(CpuProduct, GivesTheSameBitsOnAnyNumberOfThreads) {
  for (const auto& [batch, sizes] : {std::pair{1, Sizes{130, 150, 300}}, {3, {70, 90, 260}}, {37, {33, 40, 50}}}) {
    const Tensor a = randn({batch, sizes.m, sizes.k}), b = randn({batch, sizes.k, sizes.n});
    set_num_threads(1);
    const Tensor alone = matmul(a, b);
    EXPECT_TRUE(is_close(alone, matmul(a.to(DType::f64), b.to(DType::f64)).to(DType::f32), 1e-3));
    for (const int threads : {2, 7, 16}) {
      set_num_threads(threads);
      EXPECT_TRUE(is_close(matmul(a, b), alone, 0)) << batch << " matrices on " << threads << " threads";
    }
  }
  check_epilogues({130, 150, 300}, true, false);
}

TEST_F(CpuProduct, ReluKeepsNan) {
  Tensor x = ones({7, 3});
  x.slice(0, 0, 7, 6).fill_(NAN);  // in a whole tile and in a partial one
  const auto values = FusedProducts(x, -ones({3, 70}), Tensor(), ones({70})).rectified.to_vector<float>();
  for (size_t i = 0; i < values.size(); ++i) EXPECT_TRUE(i / 70 % 6 == 0 ? std::isnan(values[i]) : values[i] == 0) << i;
}

}  // namespace
}  // namespace kiln::test
