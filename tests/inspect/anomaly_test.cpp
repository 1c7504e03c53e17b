#include <kiln/detail/ramp.h>
#include <kiln/kernel.h>

#include <algorithm>
#include <cmath>

#include "support/support.h"

namespace kiln::test {
namespace {

constexpr double infinity = HUGE_VAL;

KILN_DEVICE_SUITE(Anomalies);

/// What the mode finds in `action`; with an empty `op` if nothing.
Anomaly found_in(const std::function<void()>& action, const AnomalyOptions& options = {}) {
  const AnomalyMode mode(options);
  try {
    action();
  } catch (const AnomalyError& error) {
    return error.anomaly();
  }
  return {};
}

TEST_P(Anomalies, NamesTheFirstOpItsModuleAndTheElement) {
  const nn::Sequential net{nn::ReLU(), [](const Tensor& x) { return exp(log(x - 1)); }};
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::bf16}) {
    const Tensor x = floats({2, 3, 0.5, 4, 5, 6}, {2, 3}, dtype).transpose(0, 1);
    const Anomaly anomaly = found_in([&] { net(x); });
    EXPECT_EQ(anomaly.op, "log") << dtype;
    EXPECT_EQ(anomaly.module, "1");
    EXPECT_EQ(anomaly.phase, Phase::forward);
    EXPECT_EQ(anomaly.index, Shape({2, 0}));
    EXPECT_TRUE(std::isnan(anomaly.value) && anomaly.inputs_were_finite && !anomaly.in_place);
  }
  const AnomalyMode mode;
  EXPECT_TRUE(fails_with(
      [&] {
        net(floats({2, 1}));
      },
      {"log (in 1): wrote -inf at [1] of output 0, f32 [2] on ", "Its inputs there were finite: 0"}));
}

TEST_P(Anomalies, NamesTheForwardOpOfABackwardRule) {
  const nn::Sequential net{[](const Tensor& x) { return sqrt(x); }};
  const Tensor x = floats({4, 0}).requires_grad_();
  const Tensor loss = sum(net(x));  // before the mode begins
  const AnomalyMode mode;
  EXPECT_TRUE(fails_with([&] { loss.backward(); },
                         {"sqrt_grad (in 0): wrote inf at [1]", "in the backward rule of sqrt", "finite: 0, 1"}));
  EXPECT_FALSE(x.grad().defined());
}

TEST_P(Anomalies, SeesHooksAndSumsOfGradients) {
  const Tensor x = floats({1}, {1}, DType::f16).requires_grad_();
  const Anomaly overflow = found_in([&] { (x * 40000 - x * -40000 * 0.5 + (x - 1) * 40000).backward(); });
  EXPECT_EQ(overflow.op, "add");
  EXPECT_EQ(overflow.phase, Phase::backward);
  EXPECT_EQ(overflow.backward_of, "");
  register_hook(x, [](const Tensor& g) { return g / 0; });
  const AnomalyMode mode;
  EXPECT_TRUE(fails_with([&] { (-x).backward(); }, {"div: wrote -inf", "in a gradient hook"}));
}

TEST_P(Anomalies, JudgesAWriteInPlaceByWhatWasThereBefore) {
  const Tensor x = floats({1, 3e38}), w = floats({1, 1}).requires_grad_();
  const Tensor loss = sum(w * x * 0.5);
  const Anomaly anomaly = found_in([&] { x *= 10; });
  EXPECT_EQ(anomaly.op, "mul");
  EXPECT_EQ(anomaly.index, Shape({1}));
  EXPECT_TRUE(anomaly.inputs_were_finite);
  EXPECT_TRUE(fails_with([&] { loss.backward(); }, {"written in place"}));
}

TEST_P(Anomalies, IgnoresWhatLayWhereNewValuesAreMade) {
  const Tensor recycled = floats({NAN, NAN, NAN}).to(DType::f16);
  const Anomaly anomaly = found_in([&] { detail::fill_ramp(recycled, 0, 40000); });
  EXPECT_EQ(anomaly.op, "arange");
  EXPECT_EQ(anomaly.index, Shape({2}));
  EXPECT_TRUE(anomaly.inputs_were_finite);
}

TEST_P(Anomalies, SeesAnOptimizersUpdate) {
  const Tensor fine = floats({1}).requires_grad_(), w = floats({1, -3e38}).requires_grad_();
  optim::SGD optimizer({fine, w}, {.lr = 1});
  fine.set_grad(floats({1}));
  w.set_grad(floats({1, 3e38}));
  const Anomaly anomaly = found_in([&] { optimizer.step(); });
  EXPECT_EQ(anomaly.op, "sgd");
  EXPECT_EQ(anomaly.phase, Phase::update);
  EXPECT_EQ(anomaly.index, Shape({1}));
  EXPECT_EQ(anomaly.value, -infinity);
  EXPECT_TRUE(anomaly.in_place && anomaly.inputs_were_finite);
}

TEST_P(Anomalies, AllowsMasks) {
  const Tensor x = randn({2, 3}, on_device()).requires_grad_();
  const Anomaly anomaly = found_in([&] {
    const Tensor mask = zeros({2, 3}, on_device());
    mask.select(1, 2).fill_(-infinity);
    const Tensor loaded = floats({0, 0, -infinity}).to(DType::bf16);
    for (const Tensor& masked : {x + mask, (x + loaded) * 0.5, where(mask == 0, x, -infinity)}) {
      (nll_loss(log_softmax(masked, -1), indices({0, 1})) + cross_entropy(masked, indices({0, 1}))).backward();
    }
  });
  EXPECT_EQ(anomaly.op, "");
}

TEST_P(Anomalies, FindsFaultsBesideAMask) {
  const Tensor masked = floats({infinity, 1, 1000});
  const Anomaly overflow = found_in([&] { exp(masked); });
  EXPECT_EQ(overflow.index, Shape({2}));
  EXPECT_TRUE(overflow.inputs_were_finite);
  const AnomalyMode mode;
  EXPECT_TRUE(fails_with([&] { mul(masked, 0); }, {"mul: wrote NaN at [0]", "not finite: inf, 0"}));
  EXPECT_TRUE(fails_with([&] { floats({1, 1e6}).to(DType::f16); }, {"copy: wrote inf at [1]", "finite: 1e+06"}));
}

TEST_P(Anomalies, TracesANanInTheDataToItsInput) {
  const AnomalyMode mode;
  const Tensor data = floats({1, 2, std::nan(""), 4}, {2, 2}).clone();
  EXPECT_TRUE(fails_with(
      [&] {
        matmul(ones({1, 2}, on_device()), data);
      },
      {"matmul: wrote NaN at [0, 0]", "not finite: input 1, f32 [2, 2], held NaN at [1, 0]"}));
}

TEST_P(Anomalies, TheInnermostScopeDecides) {
  const Tensor zero = floats({0});
  {
    const AnomalyMode outer;
    EXPECT_EQ(found_in([&] { log(zero); }, {.infinities = false}).op, "");
    EXPECT_EQ(found_in([&] { log(zero - 1); }, {.infinities = false}).op, "log");
    EXPECT_THROW(log(zero), AnomalyError);
  }
  EXPECT_TRUE(has_values(log(zero), {-infinity}));
}

TEST_P(Anomalies, SeesInsideAStepThatWasCompiledBefore) {
  const nn::Sequential net{[](const Tensor& x) { return sqrt(x); }};
  const Tensor w = floats({1, 1}).requires_grad_();
  auto step = compile([&](const Tensor& x) { return grad(sum(net(w * x)), {w})[0]; });
  EXPECT_TRUE(has_values(step(floats({4, 16})), {1, 2}));
  const Anomaly anomaly = found_in([&] { step(floats({4, 0})); });
  EXPECT_EQ(anomaly.op, "sqrt_grad");
  EXPECT_EQ(anomaly.backward_of, "sqrt");
  EXPECT_EQ(anomaly.module, "0");
  EXPECT_TRUE(has_values(step(floats({16, 4})), {2, 1}));
  EXPECT_EQ(step.stats().traces, 2);  // one plan is rewritten, and one is checked
  EXPECT_TRUE(fails_with([] { compile([] { const AnomalyMode mode; })(); }, {"AnomalyMode", "inside a compiled step"}));
}

TEST_P(Anomalies, ChangesNeitherResultsNorLogs) {
  const auto train = [&] {
    manual_seed(3);
    nn::Sequential net{nn::Linear(4, 8), nn::Dropout(0.5), nn::Linear(8, 3)};
    net.to(device());
    optim::AdamW optimizer(net.parameters());
    auto step = compile(
        [&](const Tensor& x, const Tensor& y) {
          optimizer.zero_grad();
          cross_entropy(net(x), y).backward();
          optimizer.step();
        },
        {.rewrite = false});
    const KernelLog log;
    for (int i = 0; i < 3; ++i) step(randn({2, 4}, on_device()), indices({0, 2}));
    return std::pair(net.parameters()[0], log.entries().size());
  };
  const auto plain = train();
  const AnomalyMode mode;
  const auto checked = train();
  EXPECT_TRUE(has_same_bits(checked.first, plain.first));
  EXPECT_EQ(checked.second, plain.second);
}

/// Runs the sample, and differentiates its results twice.
void run_with_gradients(const Op& op, Sample sample) {
  const auto is_untracked = [](const Tensor& tensor) { return !tensor.defined() || !tensor.requires_grad(); };
  TensorList leaves;
  for (int i = 0; op.record().backward != nullptr && i < std::ssize(sample.inputs); ++i) {
    const Tensor& input = sample.inputs[i];
    if (input.defined() && is_floating(input.dtype()) && std::ranges::count(op.record().constant_inputs, i) == 0)
      leaves.push_back(input.requires_grad_());
  }
  TensorList results = op.call(sample.inputs, sample.attrs);
  for (int order = 0; order < 2; ++order) {
    std::erase_if(results, is_untracked);
    for (Tensor& result : results) result = sum(result * result);
    results = grad(results, leaves, {.create_graph = true, .allow_unused = true});
  }
}

TEST(AnomalyMode, RaisesNoAlarmInAnyOpsSamplesOrRules) {
  manual_seed(1);
  for (const Op* op : all_ops()) {
    if (op->record().samples == nullptr) continue;
    for (const Sample& sample : op->record().samples()) {
      const AnomalyMode mode;
      EXPECT_NO_THROW(run_with_gradients(*op, sample)) << op->name();
    }
  }
}

}  // namespace
}  // namespace kiln::test
