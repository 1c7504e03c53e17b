// Larger sizes, and each dtype, are compared with PyTorch in tests/python/parity.
#include <kiln/kernel/require.h>

#include <cmath>
#include <random>

#include "recurrent/gpu/plan.h"
#include "support/nvrtc.h"
#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(RecurrentSteps);

constexpr int f64_units_of_any_card = 32;

/// Each step's output in plain loops, from zeros. The tensors have the steps first.
std::vector<double> plain_steps(const Tensor& gates, const Tensor& weight, const Tensor& is_within, bool from_end) {
  const int64_t steps = gates.size(0), batch = gates.size(1), lines = weight.size(0), n = weight.size(1);
  const auto x = gates.to_vector<double>(), w = weight.to_vector<double>();
  const auto within = is_within.to(DType::f64).to_vector<double>();
  const auto logistic = [](double value) { return 1 / (1 + std::exp(-value)); };
  std::vector<double> outputs(steps * batch * n);
  for (int64_t row = 0; row < batch; ++row) {
    std::vector<double> h(n), c(n);
    for (int64_t i = 0; i < steps; ++i) {
      const int64_t place = (from_end ? steps - 1 - i : i) * batch + row;
      std::vector<double> of_h(lines);
      for (int64_t at = 0; at < lines * n; ++at) of_h[at / n] += w[at] * h[at % n];
      for (int64_t u = 0; u < n && within[place] != 0; ++u) {
        const double* of_x = &x[place * lines + u];
        const auto both = [&](int gate) { return of_x[gate * n] + of_h[gate * n + u]; };
        if (lines == 4 * n) {
          c[u] = logistic(both(1)) * c[u] + logistic(both(0)) * std::tanh(both(2));
          h[u] = logistic(both(3)) * std::tanh(c[u]);
        } else {
          const double update = logistic(both(1));
          h[u] = (1 - update) * std::tanh(of_x[2 * n] + logistic(both(0)) * of_h[2 * n + u]) + update * h[u];
        }
      }
      std::ranges::copy(h, outputs.begin() + place * n);
    }
  }
  return outputs;
}

TEST_P(RecurrentSteps, MatchPlainLoopsAndTheGradientInOtherOps) {
  std::mt19937 random(1);
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  const int most_units = device().is_cuda() && device().compute_capability() < 90 ? f64_units_of_any_card : 90;
  for (int trial = 0; trial < case_count(device().is_cuda() ? 4 : 8, 100); ++trial) {
    const int64_t kinds = 3 + trial % 2, hidden = up_to(most_units), batch = up_to(20), steps = up_to(7);
    const bool from_end = (trial & 2) != 0;
    const int time = trial / 3 % 2;
    SCOPED_TRACE(detail::concat(kinds, " gates, ", hidden, " units, ", batch, " rows, trial ", trial));
    const Tensor gates = randn({steps, batch, kinds * hidden}, on_device(DType::f64)).requires_grad_();
    const Tensor weight = (randn({kinds * hidden, hidden}, gates.options()) / std::sqrt(hidden)).requires_grad_();
    const Tensor is_within = rand({steps, batch}, on_device()) > 0.2;
    TensorList state(kinds - 2, zeros({batch, hidden}, on_device(DType::f64)));
    const Tensor outputs = detail::recurrent_steps(gates.transpose(0, time), weight, {}, is_within.transpose(0, time),
                                                   {.batch_first = time == 1, .from_end = from_end}, state)
                               .transpose(0, time);
    EXPECT_TRUE(has_values(outputs, plain_steps(gates, weight, is_within, from_end), 1e-12));
    EXPECT_TRUE(has_same_bits(state[0], outputs[from_end ? 0 : -1]));

    const Tensor loss = sum(sin(outputs)) + sum(cos(state.back()));
    const TensorList composed = grad(loss, {gates, weight}, {.create_graph = true});
    const TensorList of_kernel = grad(loss, {gates, weight});
    for (size_t i = 0; i < composed.size(); ++i) EXPECT_TRUE(is_close(of_kernel[i], composed[i], 1e-11));
  }
}

TEST_P(RecurrentSteps, ALayerIsOneCallForEachDirectionCompiledToo) {
  nn::LSTM lstm(3, 5, {.bidirectional = true});
  lstm.to(device());
  const Tensor x = randn({9, 2, 3}, on_device());
  const auto gradient = [&](const Tensor& input) { return grad(sum(lstm(input).output), lstm.parameters())[1]; };
  const KernelLog log;
  const Tensor eager = gradient(x);
  EXPECT_EQ(log.count("recurrent_steps"), 2);
  EXPECT_EQ(log.count("recurrent_steps_grad"), 2);
  EXPECT_TRUE(is_close(compile(gradient)(x), eager, 1e-5));

  const Tensor tracked = lstm(x).output;
  const NoGrad no_grad;  // so that nothing is saved
  EXPECT_TRUE(has_same_bits(lstm(x).output, tracked));
  EXPECT_EQ(lstm(x.slice(1, 0, 0)).output.shape(), (Shape{9, 0, 10}));
}

TEST(RecurrentStep, ErrorsNameTheCause) {
  const auto fails = [](const Shape& gates, const Shape& weight, const Shape& h, std::string_view mention) {
    TensorList state = {zeros(h)};
    return fails_with([&] { detail::recurrent_steps(zeros(gates), zeros(weight), {}, {}, {}, state); }, {mention});
  };
  EXPECT_TRUE(fails({4, 1, 6}, {5, 2}, {1, 2}, "[5, 2]"));
  EXPECT_TRUE(fails({4, 1, 7}, {6, 2}, {1, 2}, "[4, 1, 6]"));
  EXPECT_TRUE(fails({4, 1, 6}, {6, 2}, {3, 2}, "h is f32 [3, 2]"));
  EXPECT_TRUE(fails({0, 1, 6}, {6, 2}, {1, 2}, "at least one step"));
  EXPECT_TRUE(fails({4, 1, 8}, {8, 2}, {1, 2}, "an LSTM takes a c"));
}

const recurrent::Card without_clusters{64 << 10, false, {0, 40}};
const recurrent::Card with_clusters{227 << 10, true, {0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7}};

TEST(RecurrentStep, PlansCoverTheWeightsAndFitTheCard) {
  for (const recurrent::Card* card : {&without_clusters, &with_clusters}) {
    for (int hidden = 1; hidden < 1200; hidden += 1 + hidden / 8) {
      for (const bool is_grad : {false, true}) {
        const recurrent::Problem problem{is_grad, DType::f32, DType::f32, 4, hidden, 1 + hidden * 37 % 500, 10};
        const auto plan = best_plan(problem, *card, true);
        ASSERT_TRUE(plan || hidden > (card == &with_clusters ? 512 : 96)) << hidden;
        if (!plan) continue;
        EXPECT_LE(plan->shared_bytes, card->shared_bytes);
        EXPECT_GT(card->clusters[plan->blocks], 0);
        const int all = plan->blocks * plan->units, own = 4 * plan->units;
        EXPECT_GE(all, hidden);
        EXPECT_GE(16 * plan->groups * plan->tiles, is_grad ? all : own);
        EXPECT_GE(16 * plan->splits * plan->chunks, is_grad ? own : all);
        EXPECT_LE(32 * plan->groups * plan->splits, plan->threads);
      }
    }
  }
  for (int hidden = 1; hidden <= f64_units_of_any_card; ++hidden) {
    for (const bool is_grad : {false, true})
      EXPECT_TRUE(best_plan({is_grad, DType::f64, DType::f64, 4, hidden, 20, 7}, without_clusters, false)) << hidden;
  }
  EXPECT_FALSE(best_plan({false, DType::f32, DType::f32, 4, 1024, 64, 10}, with_clusters, true));
  for (const bool allows_tf32 : {false, true}) {
    const recurrent::Problem usual{false, DType::f32, DType::f32, 4, 256, 64, 10};
    EXPECT_EQ(best_plan(usual, with_clusters, allows_tf32)->uses_matrix_units, allows_tf32);
  }
}

class RecurrentSource : public WithNvrtc {};

// A source asserts that its shared memory is within its plan's.
TEST_F(RecurrentSource, CompilesForOldAndNewCards) {
  for (const bool is_grad : {false, true}) {
    const recurrent::Problem old_card{is_grad, DType::f16, DType::f32, 3, 13, 5, 10};
    EXPECT_NO_THROW(detail::rtc::compile(source_of(old_card, *best_plan(old_card, without_clusters, true)), 75));
    const recurrent::Problem new_card{is_grad, DType::f32, DType::f32, 4, 130, 8, 10};
    const recurrent::Plan plan = *best_plan(new_card, with_clusters, true);
    EXPECT_GT(plan.blocks, 1);
    EXPECT_NO_THROW(detail::rtc::compile(source_of(new_card, plan), 90));
  }
}

}  // namespace
}  // namespace kiln::test
