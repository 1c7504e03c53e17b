#include <array>
#include <cmath>
#include <random>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Matmul);
KILN_DEVICE_SUITE(Linear);

/// The product of two batches of matrices by the definition, in f64 on the CPU.
Tensor reference(const Tensor& a, const Tensor& b) {
  const int64_t m = a.size(-2), k = a.size(-1), n = b.size(-1);
  const Shape batch = broadcast_shapes(a.shape().slice(0, a.rank() - 2), b.shape().slice(0, b.rank() - 2));
  const auto batch_of = [&](int64_t rows, int64_t columns) {
    Shape shape = batch;
    shape.push_back(rows);
    shape.push_back(columns);
    return shape;
  };
  const auto left = a.expand(batch_of(m, k)).to_vector<double>();
  const auto right = b.expand(batch_of(k, n)).to_vector<double>();
  std::vector<double> result(batch.numel() * m * n);
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    for (int64_t j = 0; j < k; ++j) result[i] += left[i / n * k + j] * right[(i / (m * n) * k + j) * n + i % n];
  }
  return tensor(result, batch_of(m, n));
}

class Cases {
 public:
  explicit Cases(Device device) : device_(device) {}

  int64_t pick(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(engine_); }
  int64_t size() { return std::array{pick(0, 2), pick(1, 40), pick(1, 40), 8 * pick(1, 9)}[pick(0, 3)]; }
  DType dtype() { return std::array{DType::f32, DType::f64, DType::f16, DType::bf16}[pick(0, 3)]; }

  /// Small whole numbers, whose sums of products are exact in f32 and TF32: contiguous, transposed, cut from longer
  /// rows, or scattered.
  Tensor operand(Shape shape, DType dtype) {
    const int64_t layout = pick(0, 4);
    const int64_t before = layout == 2 ? pick(0, 8) : 0;
    shape[-1] += before;
    const Tensor values = randint(-3, 4, shape).to(dtype).to(device_);
    if (layout == 0) return scattered(values).detach();
    if (layout == 1 && shape.rank() > 1) return values.transpose(-1, -2).contiguous().transpose(-1, -2).detach();
    return values.slice(-1, before).detach();
  }

 private:
  Device device_;
  std::mt19937 engine_{1};
};

std::string describe(const TensorList& operands) {
  ::testing::Message out;
  for (const Tensor& t : operands) out << t.dtype() << ' ' << t.shape() << " with strides " << t.strides() << "; ";
  return out.GetString();
}

/// Whether `actual` is `exact`, rounded once.
::testing::AssertionResult is_rounded(const Tensor& actual, const Tensor& exact) {
  return is_close(actual, exact.to(actual.dtype()), 0);
}

Tensor flipped(const Tensor& matrices) { return matrices.detach().transpose(-1, -2); }

TEST_P(Matmul, MultipliesMatricesAndVectors) {
  const Tensor a = floats({1, 2, 3, 4, 5, 6}, {2, 3});
  const Tensor v = floats({1, 0, -1});
  EXPECT_TRUE(is_close(matmul(a, flipped(a)), floats({14, 32, 32, 77}, {2, 2})));
  EXPECT_TRUE(is_close(matmul(a, v), floats({-2, -2})));
  EXPECT_TRUE(is_close(matmul(v, flipped(a)), floats({-2, -2})));
  EXPECT_TRUE(is_close(matmul(v, v), floats({2}, {})));
  EXPECT_TRUE(is_close(matmul(a.view({2, 1, 3}), v), floats({-2, -2}, {2, 1})));
  EXPECT_TRUE(is_close(matmul(v, a.view({2, 3, 1})), floats({-2, -2}, {2, 1})));
}

TEST_P(Matmul, AgreesWithTheDefinitionOnRandomCases) {
  const std::array<Shape, 6> batches = {Shape{}, Shape{}, Shape{1}, Shape{3}, Shape{2, 1}, Shape{2, 3}};
  Cases cases(device());
  for (int i = 0; i < case_count(60, 2000) && !HasFailure(); ++i) {
    Shape a_shape = batches[cases.pick(0, 5)], b_shape = batches[cases.pick(0, 5)];
    const int64_t k = cases.size();
    for (const int64_t size : {cases.size(), k}) a_shape.push_back(size);
    for (const int64_t size : {k, cases.size()}) b_shape.push_back(size);
    const DType dtype = cases.dtype();
    set_allow_tf32(i % 2 == 0);
    const Tensor a = cases.operand(a_shape, dtype).requires_grad_();
    const Tensor b = cases.operand(b_shape, dtype).requires_grad_();
    SCOPED_TRACE(describe({a, b}));

    const Tensor c = matmul(a, b);
    EXPECT_TRUE(is_rounded(c, reference(a, b)));
    const Tensor dc = cases.operand(c.shape(), dtype);
    c.backward(dc);
    EXPECT_TRUE(is_close(a.grad(), sum_to_size(reference(dc, flipped(b)), a_shape)));
    EXPECT_TRUE(is_close(b.grad(), sum_to_size(reference(flipped(a), dc), b_shape)));
  }
}

TEST_P(Matmul, TakesLongBatchesOfTinyMatrices) {
  Cases cases(device());
  for (int i = 0; i < case_count(24, 500) && !HasFailure(); ++i) {
    const int64_t batch = cases.pick(2, 3000), m = cases.pick(1, 4), k = cases.pick(1, 4), n = cases.pick(1, 4);
    const DType dtype = cases.dtype();
    const Tensor a = cases.operand({i % 4 == 0 ? 1 : batch, m, k}, dtype), b = cases.operand({batch, k, n}, dtype);
    EXPECT_TRUE(is_rounded(matmul(a, b), reference(a, b))) << describe({a, b});
  }
}

TEST_P(Matmul, SharesLargeProductsAmongThreads) {
  Cases cases(device());
  for (const auto& [a_shape, b_shape] : {std::pair<Shape, Shape>{{201, 70}, {70, 50}}, {{3, 40, 70}, {3, 70, 99}}}) {
    const Tensor a = cases.operand(a_shape, DType::f32), b = cases.operand(b_shape, DType::f32);
    EXPECT_TRUE(is_rounded(matmul(a, b), reference(a, b)));
  }
}

TEST_P(Matmul, TakesMoreMatricesThanAGridHasLayers) {
  Cases cases(device());
  const Tensor a = cases.operand({70000, 2, 3}, DType::f32), b = cases.operand({70000, 3, 2}, DType::f32);
  EXPECT_TRUE(is_rounded(matmul(a, b), reference(a, b)));
}

TEST_P(Matmul, SumsSixteenBitValuesInF32) {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    EXPECT_TRUE(
        has_values(matmul(ones({1, 8192}, on_device(dtype)), ones({8192, 2}, on_device(dtype))), {8192, 8192}, 0));
  }
}

TEST_P(Matmul, KeepsEveryBitOfF32WithoutTf32) {
  const double value = 1 + std::ldexp(1, -16);
  const Tensor c = matmul(full({128, 64}, value, on_device()), ones({64, 128}, on_device()));
  EXPECT_TRUE(is_close(c, full_like(c, 64 * value), 0));
}

TEST_P(Matmul, CopiesNeitherTransposedNorSlicedOperands) {
  const Tensor x = randn({6, 9}, on_device()).slice(1, 1, 5);
  const Tensor weight = randn({3, 4}, on_device()).requires_grad_();
  const Tensor dy = randn({6, 3}, on_device());
  const KernelLog log;
  matmul(x, weight.transpose(0, 1)).backward(dy);
  EXPECT_EQ(log.count("matmul"), 2);
  EXPECT_EQ(log.entries().size(), 2U);
  EXPECT_TRUE(weight.grad().is_contiguous());
}

TEST_P(Matmul, SaysWhatIsWrong) {
  const Tensor a = zeros({2, 3, 4}, on_device());
  EXPECT_TRUE(fails_with([&] { matmul(a, a); }, {"matmul: ", "[2, 3, 4]", "4 columns", "3 rows"}));
  EXPECT_TRUE(fails_with([&] { matmul(a, zeros({5, 4, 3}, on_device())); }, {"[5, 4, 3]", "broadcast"}));
  EXPECT_TRUE(fails_with([&] { matmul(a, zeros({}, on_device())); }, {"vectors or matrices", "[]"}));
  EXPECT_TRUE(fails_with([&] { matmul(a, flipped(a).to(DType::f64)); }, {"f32", "f64"}));
  EXPECT_TRUE(fails_with([&] { matmul(a.to(DType::i64), flipped(a).to(DType::i64)); }, {"floating", "i64"}));
}

TEST_P(Linear, AgreesWithTheDefinitionOnRandomCases) {
  Cases cases(device());
  for (int i = 0; i < case_count(60, 2000) && !HasFailure(); ++i) {
    Shape shape =
        std::array{Shape{}, Shape{cases.size()}, Shape{cases.size()}, Shape{2, cases.size()}}[cases.pick(0, 3)];
    const int64_t rows = shape.numel(), in = cases.size(), out = cases.size();
    shape.push_back(in);
    const DType dtype = cases.dtype();
    set_allow_tf32(i % 2 == 0);
    const Tensor x = cases.operand(shape, dtype).requires_grad_();
    const Tensor weight = cases.operand({out, in}, dtype).requires_grad_();
    const Tensor bias = cases.operand({out}, dtype).requires_grad_();
    SCOPED_TRACE(describe({x, weight, bias}));

    const Tensor x_rows = x.detach().reshape({rows, in});
    const Tensor product = reference(x_rows, flipped(weight));
    EXPECT_TRUE(is_rounded(linear(x, weight).view({rows, out}), product));
    const Tensor y = linear(x, weight, bias);
    EXPECT_TRUE(is_rounded(y.view({rows, out}), product + bias.detach().to(Device::cpu())));

    const Tensor dy = cases.operand(y.shape(), dtype);
    const Tensor dy_rows = dy.reshape({rows, out});
    y.backward(dy);
    EXPECT_TRUE(is_rounded(x.grad(), reference(dy_rows, weight).view(shape)));
    EXPECT_TRUE(is_rounded(weight.grad(), reference(flipped(dy_rows), x_rows)));
    EXPECT_TRUE(is_rounded(bias.grad(), reference(ones({1, rows}), dy_rows).view({out})));
  }
}

TEST_P(Linear, IsOneKernelForwardAndOneForEachGradient) {
  const Tensor x = randn({2, 4, 8}, on_device()).requires_grad_();
  const Tensor weight = randn({16, 8}, on_device()).requires_grad_();
  const Tensor bias = randn({16}, on_device()).requires_grad_();
  const Tensor dy = randn({2, 4, 16}, on_device());
  const KernelLog log;
  linear(x, weight, bias).backward(dy);
  EXPECT_EQ(log.entries().size(), 4U);
  EXPECT_TRUE(weight.grad().is_contiguous());
}

class PaddedProducts : public OnGpu {};

TEST_F(PaddedProducts, AgreeWithTheDefinitionOnRandomCases) {
  const ForceKernel for_matmul("matmul", "cublas_padding"), for_linear("linear", "cublas_padding");
  Cases cases(Device::cuda());
  for (int i = 0; i < case_count(60, 2000) && !HasFailure(); ++i) {
    const auto size = [&] { return 1 + cases.size(); };
    const int64_t batch = cases.pick(1, 3), m = size(), k = size(), n = size();
    const DType dtype = i % 2 == 0 ? DType::bf16 : DType::f16;
    const Tensor a = cases.operand({batch, m, k}, dtype), b = cases.operand({batch, k, n}, dtype);
    EXPECT_TRUE(is_rounded(matmul(a, b), reference(a, b))) << describe({a, b});
    const Tensor x = a[0].contiguous(), weight = flipped(b[0]).contiguous();
    const Tensor bias = randint(-3, 4, {n + 1}).to(dtype).to(Device::cuda()).slice(0, i % 3 % 2, i % 3 % 2 + n);
    EXPECT_TRUE(is_close(linear(x, weight, bias), reference(x, b[0]) + bias.to(Device::cpu())))
        << describe({x, weight});
  }
}

TEST_F(PaddedProducts, RunOnlyWhereALargeProductHasAnOddSize) {
  const auto count_padded = [](int64_t rows, int64_t outputs, DType dtype) {
    const TensorOptions options{dtype, Device::cuda()};
    const Tensor x = ones({rows, 512}, options).requires_grad_(),
                 weight = ones({outputs, 512}, options).requires_grad_();
    const KernelLog log;
    const Tensor y = linear(x, weight);
    y.backward(ones_like(y));
    EXPECT_TRUE(all(y == 512).item<bool>() && all(weight.grad() == rows).item<bool>());
    return log.count("linear", "cublas_padding") + log.count("matmul", "cublas_padding");
  };
  EXPECT_EQ(count_padded(4096, 1365, DType::bf16), 3);
  EXPECT_EQ(count_padded(4096, 1368, DType::bf16), 0);
  EXPECT_EQ(count_padded(4096, 1365, DType::f32), 0);
  EXPECT_EQ(count_padded(16, 65, DType::bf16), 0);
}

TEST_P(Linear, SaysWhatIsWrong) {
  const Tensor x = zeros({8, 90}, on_device());
  const Tensor weight = zeros({10, 90}, on_device());
  EXPECT_TRUE(fails_with(
      [&] {
        linear(x, zeros({10, 92}, on_device()));
      },
      {"linear: input is [8, 90] but the weight [10, 92] needs 92 features"}));
  EXPECT_TRUE(fails_with([&] { linear(x, weight[0]); }, {"[out, in]", "[90]"}));
  EXPECT_TRUE(fails_with([&] { linear(x, weight, x[0]); }, {"bias is [90]", "[10]"}));
  EXPECT_TRUE(fails_with([&] { linear(x.to(DType::bf16), weight); }, {"input is bf16", "weight is f32"}));
}

}  // namespace
}  // namespace kiln::test
