#include <algorithm>
#include <cmath>

#include "support/random_cases.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(LogSoftmax);

constexpr double infinity = HUGE_VAL;

/// Calls `body` with the positions of each row along `dim`.
template <class Body>
void for_each_row(const Shape& shape, int dim, const Body& body) {
  const int64_t inner = shape.slice(dim + 1, shape.rank()).numel();
  std::vector<int64_t> row(shape[dim]);
  for (int64_t r = 0; r < shape.numel() / shape[dim]; ++r) {
    for (int64_t i = 0; i < shape[dim]; ++i) row[i] = (r / inner * shape[dim] + i) * inner + r % inner;
    body(row);
  }
}

std::vector<double> reference(const Tensor& logits, int dim) {
  auto x = logits.to_vector<double>();
  for_each_row(logits.shape(), dim, [&](const std::vector<int64_t>& row) {
    long double total = 0;
    for (const int64_t i : row) total += std::exp(x[i]);
    for (const int64_t i : row) x[i] -= std::log(static_cast<double>(total));
  });
  return x;
}

std::vector<double> reference_gradient(const Tensor& output, const Tensor& upstream, int dim) {
  const auto y = output.to_vector<double>();
  auto dy = upstream.to_vector<double>();
  for_each_row(output.shape(), dim, [&](const std::vector<int64_t>& row) {
    long double total = 0;
    for (const int64_t i : row) total += dy[i];
    for (const int64_t i : row) dy[i] -= std::exp(y[i]) * static_cast<double>(total);
  });
  return dy;
}

void expect_softmax_matches(const Tensor& logits, const Tensor& dy, int dim) {
  const Tensor x = logits.detach().requires_grad_();
  const Tensor y = softmax(x, dim);
  y.backward(dy);
  const auto p = y.to_vector<double>();
  auto wanted = reference(x, dim), dx = dy.to_vector<double>();
  for (double& value : wanted) value = std::exp(value);
  for_each_row(x.shape(), dim, [&](const std::vector<int64_t>& row) {
    double total = 0;
    for (const int64_t i : row) total += p[i] * dx[i];
    for (const int64_t i : row) dx[i] = p[i] * (dx[i] - total);
  });
  EXPECT_TRUE(has_values(y, wanted)) << "softmax";
  EXPECT_TRUE(has_values(x.grad(), dx)) << "softmax";
}

void expect_matches_reference(const Tensor& logits, const Tensor& dy, int dim) {
  SCOPED_TRACE(::testing::Message() << logits.shape() << " " << logits.dtype() << " along " << dim);
  const Tensor x = logits.detach().requires_grad_();
  const Tensor y = log_softmax(x, dim);
  ASSERT_EQ(y.shape(), x.shape());
  ASSERT_EQ(y.dtype(), x.dtype());
  y.backward(dy);
  EXPECT_TRUE(has_values(y, reference(x, dim)));
  EXPECT_TRUE(has_values(x.grad(), reference_gradient(y, dy, dim)));
  expect_softmax_matches(logits, dy, dim);
}

TEST_P(LogSoftmax, GivesKnownValuesAlongEachDimension) {
  const Tensor x = floats({0, std::log(3.0), 0, 0}, {2, 2});
  EXPECT_TRUE(has_values(exp(log_softmax(x, -1)), {0.25, 0.75, 0.5, 0.5}));
  EXPECT_TRUE(has_values(exp(log_softmax(x, 0)), {0.5, 0.75, 0.5, 0.25}));
}

TEST_P(LogSoftmax, HugeLogitsNeitherOverflowNorRoundTheSumAway) {
  const double half = std::log(0.5);
  const Tensor x = floats({1e30, 1e30, -1e30, -1e30, 1000, 0}, {3, 2});
  EXPECT_TRUE(has_values(log_softmax(x, 1), {half, half, half, half, 0, -1000}));
  EXPECT_TRUE(has_values(log_softmax(x.transpose(0, 1), 0), {half, half, 0, half, half, -1000}));
}

TEST_P(LogSoftmax, MaskedLogitsHaveNoProbability) {
  for (const Shape& shape : {Shape{3}, Shape{700}, Shape{70001}, Shape{300, 4}}) {
    const Tensor x = full(shape, -infinity, on_device());
    x.slice(0, -2).fill_(1);
    expect_matches_reference(x, randn(shape, on_device()) + 1, 0);
  }
}

TEST_P(LogSoftmax, RowWithoutAFiniteSumIsNanAndSpoilsNoOther) {
  const double nan = std::nan("");
  const Tensor x = floats({-infinity, -infinity, nan, 0, infinity, 0, 0, -infinity}, {4, 2});
  const std::vector<double> wanted = {nan, nan, nan, nan, nan, nan, 0, -infinity};
  EXPECT_TRUE(has_values(log_softmax(x, 1), wanted));
  EXPECT_TRUE(has_values(log_softmax(x.transpose(0, 1), 0).transpose(0, 1), wanted));
}

TEST_P(LogSoftmax, DifferentiatesTwice) {
  // With p = [1/4, 3/4], the first output has the gradient [1, 0] - p, whose first entry has p0 p1 [-1, 1].
  const Tensor x = floats({0, std::log(3.0)}).requires_grad_();
  const Tensor dy = floats({1, 0}).requires_grad_();
  log_softmax(x, 0).backward(dy, {.create_graph = true});
  const Tensor slope = x.grad();
  x.set_grad({});
  slope.backward(floats({1, 0}));
  EXPECT_TRUE(has_values(x.grad(), {-0.1875, 0.1875}));
  EXPECT_TRUE(has_values(dy.grad(), {0.75, -0.25}));
}

TEST_P(LogSoftmax, TakesScalarsAndEmptyTensors) {
  EXPECT_TRUE(has_values(log_softmax(floats({5}, {}), -1), {0}));
  EXPECT_EQ(log_softmax(zeros({0, 3}, on_device()), 1).shape(), Shape({0, 3}));
  EXPECT_EQ(log_softmax(zeros({3, 0}, on_device()), 1).shape(), Shape({3, 0}));
}

TEST_P(LogSoftmax, RejectsBadArguments) {
  EXPECT_TRUE(fails_with([] { log_softmax(floats({1, 2}), 3); }, {"log_softmax", "3"}));
  EXPECT_TRUE(fails_with([] { log_softmax(indices({1, 2}), 0); }, {"log_softmax", "i64", "floating"}));
}

TEST_P(LogSoftmax, MatchesReferenceWhereTheKindOfRowChanges) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t width : {1, 2, 64, 65, 128, 129, 512, 513, 1024, 1025, 16384, 16385, 32768, 32769, 100003}) {
      expect_matches_reference(3 * randn({3, width}, on_device(dtype)), randn({3, width}, on_device(dtype)) + 0.01, 1);
    }
  }
}

TEST_P(LogSoftmax, MatchesReferenceOnManyShortRows) {
  for (const DType dtype : {DType::f64, DType::f32, DType::bf16}) {
    for (const Shape& shape : {Shape{1031, 3}, Shape{128, 10}, Shape{257, 63}})
      expect_matches_reference(3 * randn(shape, on_device(dtype)), randn(shape, on_device(dtype)), 1);
  }
}

TEST_P(LogSoftmax, MatchesReferenceOnRandomCases) {
  RandomCases pick(2);
  for (int i = 0; i < case_count(60, 2000); ++i) {
    const int64_t size = 1 + pick.below(int64_t{2} << pick.below(12));
    const std::vector<int64_t> inners = {1, 1 + pick.below(5), 8 * (1 + pick.below(3)), 1 + pick.below(30000 / size)};
    const Shape shape{1 + pick.below(5), size, inners[i % inners.size()]};
    const TensorOptions options = on_device(pick.floating_dtype());
    const Tensor x = pick.layout_of(3 * randn(shape, options));
    const Tensor dy = pick.layout_of(randn(shape, options));
    expect_matches_reference(x, dy, pick.below(4) == 0 ? static_cast<int>(pick.below(3)) : 1);
  }
}

}  // namespace
}  // namespace kiln::test
