// A cross entropy whose logits are never in memory whole.
#include "compiler/recorded_step.h"
#include "compiler/src/passes/formulas.h"
#include "compiler/src/passes/passes.h"
#include "support/random_cases.h"

namespace kiln::test {
namespace {

using Step = std::function<TensorList()>;

KILN_DEVICE_SUITE(SplitLoss);

/// Splits the step's losses however small they are, and runs it. Gives the results and the explanation.
std::pair<TensorList, std::string> run_split(const Step& step, int64_t classes_at_once = 256) {
  RecordedStep recorded(step);
  const auto split = [&](detail::Rewriter& rewriter) {
    for (int i = 0; i < rewriter.size(); ++i) {
      if (const detail::Link loss = detail::link_at(rewriter, i, "cross_entropy"))
        detail::split_loss(rewriter, loss, classes_at_once);
    }
  };
  const std::function<void(detail::Rewriter&)> passes[] = {detail::drop_dead_calls, split};
  detail::run_in_turn(recorded.program, passes, [](const auto& pass, detail::Rewriter& rewriter) { pass(rewriter); });
  detail::fuse(recorded.program, {});
  const std::string text = recorded.run();
  return {recorded.results, text};
}

/// Holds the split step to the eager one, and tells whether any call still has all the logits.
bool keeps_logits(const Step& step, const Shape& logits, double tolerance) {
  const TensorList wanted = step();
  const auto [actual, text] = run_split(step);
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_EQ(actual[i].dtype(), wanted[i].dtype());
    const Tensor size = amax(abs(wanted[i].to(DType::f32))) + 1e-6;
    EXPECT_TRUE(is_close(actual[i] / size, wanted[i] / size, tolerance)) << "result " << i << " of\n" << text;
  }
  return text.find(detail::concat(logits)) != std::string::npos;
}

TensorList with_gradients(const Tensor& loss, const TensorList& leaves, const Tensor& upstream = {}) {
  TensorList results =
      grad(upstream.defined() ? loss * upstream : loss * 3, leaves, {.grad_outputs = {ones_like(loss)}});
  results.push_back(loss.detach());
  return results;
}

TEST_P(SplitLoss, AgreesWithEagerOnRandomCases) {
  RandomCases random(1);
  for (int i = 0; i < case_count(device().is_cuda() ? 12 : 24, 300) && !HasFailure(); ++i) {
    const int64_t rows = 2 + random.below(40), width = 8 * (1 + random.below(3));
    const int64_t classes = 512 + (i % 4 == 0 ? 128 * random.below(3) : random.below(400));
    const TensorOptions options = on_device(i % 2 == 0 ? DType::f32 : DType::bf16);
    const bool is_linear = random.below(3) > 0, widens = random.below(2) == 0, has_gradients = i % 5 != 4;
    TensorList leaves{randn({rows, width}, options),
                      randn(is_linear ? Shape{classes, width} : Shape{width, classes}, options)};
    if (is_linear && random.below(2) == 0) leaves.push_back(randn({classes}, options));
    for (Tensor& leaf : leaves) leaf.requires_grad_();
    const CrossEntropyOptions how{.ignore_index = random.below(2) == 0 ? -100 : 5,
                                  .reduction = std::array{Reduction::mean, Reduction::sum, Reduction::none}[i % 3],
                                  .label_smoothing = random.below(2) == 0 ? 0 : 0.2};
    const Tensor drawn = randint(0, classes, {rows}, {.device = device()});
    const Tensor target = where(rand({rows}, on_device()) < (i == 6 ? 2 : 0.2), how.ignore_index, drawn);
    target[0].fill_(i == 6 ? how.ignore_index : classes - 1);
    const Tensor upstream = how.reduction == Reduction::none ? randn({rows}, options) : Tensor();
    const Step step = [&] {
      const Tensor logits = is_linear ? linear(leaves[0], leaves[1], leaves.size() > 2 ? leaves[2] : Tensor())
                                      : matmul(leaves[0], leaves[1]);
      const Tensor loss = cross_entropy(widens ? logits.to(DType::f32) : logits, target, how);
      return has_gradients ? with_gradients(loss, leaves, upstream) : TensorList{loss.detach()};
    };
    EXPECT_FALSE(keeps_logits(step, {rows, classes}, i % 2 == 0 ? 2e-5 : 2e-2)) << "case " << i;
  }
}

TEST_P(SplitLoss, TakesHugeAndForbiddenLogits) {
  const Tensor x = (randint(-2, 3, {9, 8}) * 4096.0).to(device()).requires_grad_();
  const Tensor weight = randint(-2, 3, {700, 8}).to(DType::f32).to(device()).requires_grad_();
  const Tensor bias = where(arange(700, on_device()) < 300, -HUGE_VAL, zeros({700}, on_device()));
  const Tensor target = randint(300, 700, {9}, {.device = device()});
  const Step step = [&] { return with_gradients(cross_entropy(linear(x, weight, bias), target), {x, weight}); };
  EXPECT_FALSE(keeps_logits(step, {9, 700}, 1e-5));
}

TEST_P(SplitLoss, LeavesLogitsThatAreNeeded) {
  const Tensor x = randn({9, 8}, on_device()).requires_grad_(), weight = randn({700, 8}, on_device()).requires_grad_();
  const Tensor target = randint(0, 700, {9}, {.device = device()}), class_weights = rand({700}, on_device());
  const std::function<Tensor(const Tensor&)> losses[] = {
      [&](const Tensor& logits) { return cross_entropy(logits, target) + mean(logits * logits); },
      [&](const Tensor& logits) { return cross_entropy(logits, target) + sum(argmax(logits, 1)); },
      [&](const Tensor& logits) { return cross_entropy(logits, target, {.weight = class_weights}); },
      [&](const Tensor& logits) { return cross_entropy(tanh(logits), target); }};
  for (const auto& loss_of : losses) {
    const Step step = [&] { return with_gradients(loss_of(linear(x, weight)), {x, weight}); };
    EXPECT_TRUE(keeps_logits(step, {9, 700}, 1e-5)) << &loss_of - losses;
  }

  const Tensor bias = randn({700}, on_device());
  const Step overwrites_bias = [&] {
    const Tensor own = bias.clone(), loss = cross_entropy(linear(x, weight, own), target);
    own.zero_();
    TensorList results = with_gradients(loss, {x, weight});
    results.push_back(own);
    return results;
  };
  EXPECT_TRUE(keeps_logits(overwrites_bias, {9, 700}, 1e-5));
}

TEST_P(SplitLoss, ReportsATargetThatIsNoClass) {
  const Tensor x = randn({2, 8}, on_device()), weight = randn({700, 8}, on_device());
  for (const int64_t bad : {700, -1}) {
    const Tensor target = indices({3, bad});
    EXPECT_TRUE(fails_with([&] { run_split([&] { return TensorList{cross_entropy(linear(x, weight), target)}; }); },
                           {detail::concat(bad), "700"}));
  }
}

class LargeLoss : public OnGpu {};

TEST_F(LargeLoss, NeedsLessMemoryThanItsLogits) {
  constexpr int64_t rows = 6000, classes = 50257;
  const TensorOptions options{DType::f32, Device::cuda()};
  const Tensor x = randn({3, rows / 3, 64}, options).requires_grad_();
  const Tensor weight = (randn({classes, 64}, options) * 0.3).requires_grad_(),
               bias = randn({classes}, options).requires_grad_();
  const Tensor target = randint(0, classes, {rows}, {.device = Device::cuda()});
  const Step body = [&] {
    const Autocast autocast(DType::bf16);
    return with_gradients(cross_entropy(linear(x, weight, bias).flatten(0, 1), target), {x, weight, bias});
  };
  auto step = compile(body);
  const TensorList actual = step(), again = step(), wanted = body();
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_LT((norm(actual[i] - wanted[i]) / norm(wanted[i])).item<double>(), i < 3 ? 6e-3 : 1e-5) << i;
    EXPECT_TRUE(has_same_bits(again[i], actual[i]));
  }
  EXPECT_LT(step.stats().planned_bytes, rows * classes) << step.explain();
  EXPECT_EQ(step.explain().find("holding") != std::string::npos, Device::cuda().compute_capability() == 90);
}

}  // namespace
}  // namespace kiln::test
