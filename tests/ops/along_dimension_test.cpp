// prod, cumprod, sort and instance_norm; and the one-pass statistics in each way that the engines walk.
#include <cmath>

#include "support/random_cases.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(AlongDimension);

TEST_P(AlongDimension, OnePassStatisticsMatchTwoPassesInF64) {
  RandomCases cases(1);
  for (const Shape& shape :
       {Shape{3, 70001, 1}, Shape{700, 3, 1}, Shape{1, 9001, 3}, Shape{2, 300, 264}, Shape{9, 40, 1}}) {
    const Tensor x = cases.layout_of(randn(shape, on_device()) * 3 + 1e5), wide = x.to(DType::f64);
    SCOPED_TRACE(::testing::Message() << shape << " with strides " << x.strides());
    const Tensor centre = mean(wide, 1, {.keepdim = true}), gaps = wide - centre;
    EXPECT_TRUE(is_close(var(x, 1, {.correction = 0}), mean(gaps * gaps, 1), 1e-6));
    EXPECT_TRUE(is_close(logsumexp(x - 1e5, 1), log(sum(exp(wide - 1e5), 1))));
    EXPECT_TRUE(is_close(amax(x, 1), amax(wide, 1), 0));
    EXPECT_TRUE(has_same_bits(sum(x > 1e5, 1).to(DType::f32), sum((x > 1e5).to(DType::f32), 1)));
  }
}

TEST_P(AlongDimension, VarianceTakesAnOutlierAndKeepsItsGradientWithALargeMean) {
  const Tensor spike = zeros({100000}, on_device());
  spike[0].fill_(1e5);
  EXPECT_TRUE(has_values(var(spike), {1e5}, 1e-6));
  const Tensor x = (floats({1, 2, 2}) + 1e7).requires_grad_();
  EXPECT_TRUE(has_values(grad(var(x), {x})[0], {-2.0 / 3, 1.0 / 3, 1.0 / 3}));
}

TEST_P(AlongDimension, ProductsDifferentiateTwiceThroughZeros) {
  const Tensor x = floats({2, 0, 3, -1, 0.5, 0, 4, 0, 1, 2}, {2, 5}, DType::f64).requires_grad_();
  EXPECT_TRUE(has_values(prod(x + 1, 0), {3, 5, 4, 0, 4.5}));
  EXPECT_TRUE(has_values(grad(sum(prod(x, 1)), {x})[0], {0, -3, 0, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(has_values(prod(zeros({0, 2}, on_device()), 0), {1, 1}));
  const auto all = [](const Tensor& t) -> TensorList { return {prod(t, 1), prod(t), cumprod(t, 1), cumprod(t, 0)}; };
  EXPECT_TRUE(gradcheck(all, x));
  EXPECT_TRUE(gradgradcheck(all, x));
}

TEST_P(AlongDimension, CumprodOfSignsFollowsTheCountOfNegatives) {
  for (const Shape& shape : {Shape{3, 1001, 1}, Shape{2, 70, 67}, Shape{1, 3, 20000}}) {
    const Tensor negatives = randint(0, 2, shape, on_device(DType::i64));
    EXPECT_TRUE(has_same_bits(cumprod(1 - 2 * negatives, 1), pow(-1, cumsum(negatives, 1))));
  }
  EXPECT_TRUE(has_values(cumprod(floats({2, INFINITY, -1}), 0), {2, INFINITY, -INFINITY}));
}

TEST_P(AlongDimension, SortIsStableWithNanLast) {
  const Tensor x = floats({2, NAN, -1, 2, 0}).requires_grad_();
  const auto [values, places] = sort(x);
  EXPECT_TRUE(has_values(values, {-1, 0, 2, 2, NAN}));
  EXPECT_TRUE(has_values(places, {2, 4, 0, 3, 1}));
  EXPECT_TRUE(has_values(argsort(x, {.descending = true}), {1, 0, 3, 4, 2}));
  values.backward(floats({1, 2, 3, 4, 5}));
  EXPECT_TRUE(has_values(x.grad(), {3, 5, 1, 4, 2}));
  const auto sorted = [](const Tensor& t) { return exp(sort(t, {.dim = 0}).values); };
  EXPECT_TRUE(gradgradcheck(sorted, randn({4, 2}, on_device(DType::f64)).requires_grad_()));
}

TEST_P(AlongDimension, InstanceNormMovesTheRunningStatisticsAndCanUseThem) {
  const Tensor x = floats({1, 3, 10, 14}, {2, 1, 2}), mean = floats({1}), variance = floats({3});
  EXPECT_TRUE(has_values(instance_norm(x, mean, variance, {}, {}, {.momentum = 0.5, .eps = 0}), {-1, 1, -1, 1}));
  EXPECT_TRUE(has_values(mean, {4}));
  EXPECT_TRUE(has_values(variance, {4}));
  EXPECT_TRUE(
      has_values(instance_norm(x, mean, variance, {}, {}, {.use_input_stats = false, .eps = 0}), {-1.5, -0.5, 3, 5}));
  EXPECT_TRUE(fails_with([&] { instance_norm(x.slice(2, 1)); }, {"instance_norm", "more than one value", "[2, 1, 1]"}));
  EXPECT_TRUE(fails_with([&] { instance_norm(x, mean); }, {"instance_norm", "both"}));
  const auto leaf = [&](const Shape& shape) { return randn(shape, on_device(DType::f64)).requires_grad_(); };
  const auto norm = [](const Tensor& t, const Tensor& weight) { return instance_norm(t, {}, {}, weight); };
  EXPECT_TRUE(gradcheck(norm, {leaf({2, 2, 3}), leaf({2})}));
  EXPECT_TRUE(gradgradcheck(norm, {leaf({2, 2, 3}), leaf({2})}));
}

}  // namespace
}  // namespace kiln::test
