#include <array>
#include <cmath>
#include <random>

#include "support/fused_products.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(SmallProduct);

/// a b, by the definition.
std::vector<double> plain_product(const Tensor& a, const Tensor& b) {
  const int64_t k = a.size(1), n = b.size(1);
  const auto left = a.to_vector<double>(), right = b.to_vector<double>();
  std::vector<double> c(a.size(0) * n);
  for (int64_t i = 0; i < std::ssize(c); ++i) {
    for (int64_t j = 0; j < k; ++j) c[i] += left[i / n * k + j] * right[j * n + i % n];
  }
  return c;
}

/// Whole numbers, exact in TF32, amid NaNs. Bit 0 of `layout` transposes them, and bit 1 spoils their alignment.
Tensor operand(int64_t rows, int64_t columns, int layout, Device device) {
  if (layout % 2 == 1) return operand(columns, rows, layout - 1, device).transpose(0, 1);
  const int64_t before = layout == 0 ? 4 : 1;
  const Tensor room = full({rows + 1, columns + 8}, NAN, {DType::f32, device});
  return room.slice(0, 0, rows).slice(1, before, before + columns).copy_(randint(-3, 4, {rows, columns}));
}

TEST_P(SmallProduct, AgreesWithTheDefinitionInEveryLayout) {
  std::mt19937 engine(1);
  for (int i = 0; i < case_count(48, 960) && !HasFailure(); ++i) {
    const int64_t unit = i / 16 % 3 == 1 ? 1 : 4;  // fours allow the wide loads
    const auto size = [&](int64_t most) {
      return unit * std::uniform_int_distribution<int64_t>(1, most / unit)(engine);
    };
    const int64_t m = size(72), n = size(72), k = size(i % 3 == 0 ? 800 : 140);
    const bool tf32 = i / 16 % 3 < 2;
    set_allow_tf32(tf32);
    SCOPED_TRACE(::testing::Message() << m << " x " << n << " x " << k << ", layouts " << i % 4 << " and " << i / 4 % 4
                                      << ", TF32 " << tf32);
    const Tensor a = operand(m, k, i % 4, device()), b = operand(k, n, i / 4 % 4, device());
    const Tensor bias = operand(1, n, 2, device()).select(0, 0), y = operand(m, n, 0, device()).contiguous();

    const std::vector<double> c = plain_product(a, b), biases = bias.to_vector<double>(), ys = y.to_vector<double>();
    std::vector<double> biased = c, rectified = c, scaled = c;
    for (size_t at = 0; at < c.size(); ++at) {
      biased[at] += biases[at % n];
      rectified[at] = std::max(biased[at], 0.0);
      scaled[at] *= ys[at];
    }

    std::optional<ForceKernel> forced;
    if (device().is_cuda() && (!tf32 || device().compute_capability() < 80)) forced.emplace("matmul", "small");
    const KernelLog log;
    EXPECT_TRUE(has_values(matmul(a, b), c, 0));
    EXPECT_EQ(log.count("matmul", "small"), device().is_cuda() ? 1 : 0);
    EXPECT_TRUE(has_values(linear(a, b.transpose(0, 1), bias), biased, 0));
    const FusedProducts fused(a, b, bias, y);
    EXPECT_TRUE(has_values(fused.rectified, rectified, 0));
    EXPECT_TRUE(has_values(fused.scaled, scaled, 0));
    EXPECT_TRUE(has_values(fused.product, c, 0));
    EXPECT_TRUE(has_values(fused.row_sums, plain_product(a, ones({k, 1})), 0));
  }
}

// Cutting off the low bits would give 1, which is three times as far away.
TEST_P(SmallProduct, RoundsToTheNearestTf32) {
  set_allow_tf32(true);
  const double step = std::ldexp(1, -10);
  const Tensor a = full({1, 1}, 1 + 0.75 * step, on_device()), one = ones({1, 1}, on_device());
  EXPECT_NEAR(matmul(a, one).item<double>(), 1 + 0.75 * step, 0.3 * step);
  EXPECT_NEAR(matmul(one, a).item<double>(), 1 + 0.75 * step, 0.3 * step);
}

}  // namespace
}  // namespace kiln::test
