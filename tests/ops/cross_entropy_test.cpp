#include <algorithm>
#include <cmath>

#include "kiln/kernel/require.h"
#include "support/random_cases.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(CrossEntropy);
using CrossEntropyOnGpu = OnGpu;

constexpr double infinity = HUGE_VAL;

struct Expected {
  std::vector<double> loss, gradient;
};

std::vector<double> log_probabilities(std::vector<double> row) {
  const double top = *std::max_element(row.begin(), row.end());
  double total = 0;
  for (const double x : row) total += std::exp(x - top);
  for (double& x : row) x = x - top - std::log(total);
  return row;
}

Expected reference(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options, const Tensor& dy) {
  const int64_t classes = logits.size(logits.rank() == 1 ? 0 : 1);
  const int64_t inner = logits.rank() > 2 ? target.numel() / target.size(0) : 1;
  const auto x = logits.to_vector<double>();
  const auto labels = target.to_vector<int64_t>();
  const auto upstream = dy.to_vector<double>();
  const auto weights = options.weight.defined() ? options.weight.to_vector<double>() : std::vector<double>(classes, 1);
  double divisor = options.reduction == Reduction::mean ? 0 : 1;
  for (const int64_t label : labels) {
    if (options.reduction == Reduction::mean && label != options.ignore_index) divisor += weights[label];
  }

  Expected expected{std::vector<double>(upstream.size()), std::vector<double>(x.size())};
  for (int64_t i = 0; i < target.numel(); ++i) {
    if (labels[i] == options.ignore_index) continue;
    const auto at = [&](int64_t c) { return (i / inner * classes + c) * inner + i % inner; };
    std::vector<double> row(classes), q(classes);
    double mass = 0;
    for (int64_t c = 0; c < classes; ++c) {
      const double share = options.label_smoothing / static_cast<double>(classes);
      row[c] = x[at(c)];
      q[c] = weights[c] * (c == labels[i] ? share + 1 - options.label_smoothing : share) / divisor;
      mass += q[c];
    }
    row = log_probabilities(row);
    const int64_t to = options.reduction == Reduction::none ? i : 0;
    for (int64_t c = 0; c < classes; ++c) {
      expected.loss[to] -= q[c] * row[c];
      expected.gradient[at(c)] = upstream[to] * (mass * std::exp(row[c]) - q[c]);
    }
  }
  return expected;
}

void expect_matches_reference(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options) {
  SCOPED_TRACE(::testing::Message() << logits.dtype() << logits.shape() << ", smoothing " << options.label_smoothing);
  const Tensor x = logits.detach().requires_grad_();
  const Tensor loss = cross_entropy(x, target, options);
  ASSERT_EQ(loss.shape(), options.reduction == Reduction::none ? target.shape() : Shape{});
  ASSERT_EQ(loss.dtype(), x.dtype());
  // The tolerance would hide the small gradients of a mean over many targets.
  const int64_t scale = options.reduction == Reduction::mean ? std::clamp<int64_t>(target.numel() / 4, 1, 10000) : 1;
  const Tensor dy = (rand(loss.shape(), loss.options()) + 0.5) * scale;
  loss.backward(dy);
  const Expected expected = reference(x, target, options, dy);
  EXPECT_TRUE(has_values(loss, expected.loss));
  EXPECT_TRUE(has_values(x.grad(), expected.gradient));
}

Tensor labels_for(const Tensor& logits) {
  const int class_dim = logits.rank() == 1 ? 0 : 1;
  Shape shape = logits.shape();
  shape.erase(class_dim);
  return randint(0, logits.size(class_dim), shape, {.device = logits.device()});
}

TEST_P(CrossEntropy, GivesKnownValues) {
  const Tensor x = floats({0, std::log(3.0), 5, 5, 0, 0}, {3, 2}).requires_grad_();
  const Tensor target = indices({1, -100, 0});
  const Tensor loss = cross_entropy(x, target, {.weight = floats({1, 3})});
  loss.backward();
  EXPECT_TRUE(has_values(loss, {(3 * std::log(4.0 / 3) + std::log(2.0)) / 4}));
  EXPECT_TRUE(has_values(x.grad(), {0.1875, -0.1875, 0, 0, -0.125, 0.125}));
  EXPECT_TRUE(has_values(
      cross_entropy(x, target, {.weight = floats({1, 3}), .reduction = Reduction::none, .label_smoothing = 0.5}),
      {2.25 * std::log(4.0 / 3) + 0.25 * std::log(4.0), 0, 1.5 * std::log(2.0)}));
}

TEST_P(CrossEntropy, SumsHalvesInF32) {
  const Tensor x = zeros({40000, 8}, on_device(DType::f16));
  EXPECT_TRUE(has_values(cross_entropy(x, labels_for(x)), {2.079}, 1e-3));
}

TEST_P(CrossEntropy, LosesNoPrecisionToLargeLogits) {
  for (const Shape& shape : {Shape{3, 5}, Shape{2, 3000}, Shape{2, 40, 4}}) {
    const Tensor x = randn(shape, on_device()) + 1e6;
    expect_matches_reference(x, labels_for(x), {.label_smoothing = 0.25});
  }
}

TEST_P(CrossEntropy, IsZeroWhereNothingCounts) {
  const Tensor x = floats({1, 2, -infinity, -infinity, NAN, 1e30}, {3, 2}).requires_grad_();
  const Tensor ignored = cross_entropy(x, indices({-100, -100, -100}), {.label_smoothing = 0.5});
  const Tensor weightless = cross_entropy(x, indices({0, 0, -100}), {.weight = floats({0, 1}), .label_smoothing = 0.5});
  (ignored + weightless).backward();
  EXPECT_TRUE(has_values(ignored, {0}));
  EXPECT_TRUE(has_values(weightless, {0}));
  EXPECT_TRUE(has_values(x.grad(), {0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(has_values(cross_entropy(zeros({0, 3}, on_device()), indices({})), {0}));
  EXPECT_TRUE(has_values(cross_entropy(zeros({2, 0}, on_device()), indices({-100, -100})), {0}));
  EXPECT_TRUE(has_values(cross_entropy(zeros({2, 3, 0}, on_device()), indices({}).view({2, 0})), {0}));
}

TEST_P(CrossEntropy, PassesOverMaskedClasses) {
  for (const Shape& shape : {Shape{1, 3}, Shape{1, 9000}, Shape{1, 100, 4}}) {
    const Tensor x = full(shape, -infinity, on_device());
    x.slice(1, -2).fill_(0);
    const Tensor weight = zeros({shape[1]}, on_device());
    weight.slice(0, -2).fill_(1);
    const Tensor target = full_like(labels_for(x), shape[1] - 1);
    const Tensor loss = cross_entropy(x.requires_grad_(), target);
    loss.backward();
    EXPECT_TRUE(has_values(loss, {std::log(2.0)}));
    EXPECT_TRUE(has_values(sum(x.grad() * x.grad()) * target.numel(), {0.5}));
    EXPECT_TRUE(
        has_values(cross_entropy(x, target, {.weight = weight, .label_smoothing = 1}) * shape[1], {std::log(4.0)}));
    EXPECT_TRUE(has_values(cross_entropy(x, target, {.label_smoothing = 0.5}), {infinity}));
    EXPECT_TRUE(has_values(cross_entropy(x, zeros_like(target)), {infinity}));
  }
}

TEST_P(CrossEntropy, PassesOnNan) {
  EXPECT_TRUE(has_values(cross_entropy(floats({NAN, 0, 1}, {1, 3}), indices({1})), {NAN}));
}

TEST_P(CrossEntropy, HasTheSecondDerivativeOfTheUnfusedForm) {
  const Tensor x = floats({2, 2, -1, 0, -infinity, 1}, {2, 3}).requires_grad_();  // a tie for the maximum, and a mask
  const Tensor target = indices({0, 2});
  const Tensor direction = randn({2, 3}, on_device());
  const auto curvature = [&](const Tensor& loss) {
    return grad(sum(grad(loss, {x}, {.create_graph = true})[0] * direction), {x})[0];
  };
  EXPECT_TRUE(is_close(curvature(cross_entropy(x, target)), curvature(nll_loss(log_softmax(x, 1), target))));
}

TEST_P(CrossEntropy, NamesWhatIsWrong) {
  const Tensor x = zeros({2, 3}, on_device());
  const Tensor target = indices({0, 1});
  EXPECT_TRUE(fails_with([&] { cross_entropy(x, indices({0, 41})); }, {"cross_entropy", "target", "41", "3"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy(x, indices({0})); }, {"target is [1]", "logits [2, 3]"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy(x, floats({0, 1})); }, {"target", "i64"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy(target, target); }, {"logits", "floating"}));
  EXPECT_TRUE(fails_with([&] { cross_entropy(x, target, {.weight = floats({1})}); }, {"weight is [1]", "[3]"}));
  for (const double smoothing : {-0.5, 1.5, std::nan("")})
    EXPECT_TRUE(fails_with([&] { cross_entropy(x, target, {.label_smoothing = smoothing}); }, {"label_smoothing"}));
  EXPECT_TRUE(has_values(cross_entropy(x, target), {std::log(3.0)}));
}

TEST_P(CrossEntropy, MatchesPlainLoopsOnLargeShapes) {
  for (const Shape& shape : {Shape{3, 50257}, Shape{9000, 3}, Shape{2, 700, 24}, Shape{1, 3, 20001}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      const Tensor x = randn(shape, on_device(dtype));
      expect_matches_reference(x, labels_for(x), {.label_smoothing = dtype == DType::f32 ? 0.1 : 0});
    }
  }
}

/// Too many rows for one pass of the grid, and enough that a warp takes a long one alone.
TEST_F(CrossEntropyOnGpu, MatchesTheUnfusedFormOnManyRows) {
  for (const Shape& shape : {Shape{10000, 4201}, Shape{6000, 1500}, Shape{3000000, 3}, Shape{3, 2, 1000001}}) {
    const Tensor x = randn(shape, {.device = Device::cuda()}).requires_grad_();
    const Tensor target = labels_for(x);
    const Tensor fused = cross_entropy(x, target);
    const Tensor unfused = nll_loss(log_softmax(x, 1), target);
    EXPECT_TRUE(is_close(fused, unfused));
    const Tensor difference = (grad(fused, {x})[0] - grad(unfused, {x})[0]) * target.numel();
    EXPECT_EQ(sum(difference * difference < 1e-10).item<int64_t>(), x.numel());
  }
}

TEST_P(CrossEntropy, ReadsChannelsLastAndTransposedLogitsWhereTheyLie) {
  for (const Tensor& x :
       {to_channels_last(randn({2, 5, 3, 4}, on_device())), randn({6, 9}, on_device()).transpose(0, 1)}) {
    const Tensor target = labels_for(x);
    expect_matches_reference(x, target, {.ignore_index = 1, .reduction = Reduction::none});
    if (x.rank() == 2 && device().is_cpu()) continue;
    const Tensor logits = x.detach().requires_grad_();
    const KernelLog log;
    for (const Tensor& loss : {cross_entropy(logits, target), nll_loss(logits, target)})
      EXPECT_EQ(grad(loss, {logits})[0].strides(), x.strides());
    EXPECT_EQ(log.count("copy"), 0);
    EXPECT_TRUE(fails_with([&] { cross_entropy(x, target.flatten().slice(0, 1)); }, {detail::concat(x.shape())}));
  }
}

TEST_P(CrossEntropy, MatchesPlainLoopsOnRandomCases) {
  RandomCases cases(11);
  for (int i = 0; i < case_count(30, 2000); ++i) {
    SCOPED_TRACE(i);
    const int64_t classes = 1 + cases.below(cases.below(3) == 0 ? 1500 : 40);
    const Shape shapes[] = {{classes},
                            {1 + cases.below(70), classes},
                            {1 + cases.below(3), classes, 1 + cases.below(70)},
                            {2, classes, 1 + cases.below(3), 8}};
    const TensorOptions like = on_device(cases.floating_dtype());
    const Tensor x = cases.layout_of(3 * randn(shapes[cases.below(4)], like));
    CrossEntropyOptions options;
    if (cases.below(2) == 0) options.weight = cases.layout_of(rand({classes}, like) + 0.5);
    if (cases.below(2) == 0) options.ignore_index = cases.below(classes);
    options.reduction = static_cast<Reduction>(cases.below(3));
    options.label_smoothing = cases.below(2) == 0 ? 0 : static_cast<double>(cases.below(11)) / 10;
    expect_matches_reference(x, cases.layout_of(labels_for(x)), options);
  }
}

}  // namespace
}  // namespace kiln::test
