// Derivatives of functions and the distributions, against closed forms. tests/python/parity holds them to PyTorch.
#include <cmath>
#include <numbers>

#include "support/support.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(Derivatives);

TEST_P(Derivatives, OfAProductWithAMatrix) {
  const Tensor matrix = floats({1, 2, 3, 4, 5, 6}, {2, 3}), x = floats({1, 0, -1});
  const auto times = [&](const Tensor& at) { return matmul(matrix, at); };
  EXPECT_TRUE(is_close(jacobian(times, x), matrix));
  EXPECT_TRUE(is_close(jacobian(times, x, {.forward_mode = true}), matrix));
  EXPECT_TRUE(has_values(vjp(times, x, floats({1, 10})).product, {41, 52, 63}));
  const auto [y, change] = jvp(times, x, floats({1, 1, 0}));
  EXPECT_TRUE(has_values(y, {-2, -2}));
  EXPECT_TRUE(has_values(change, {3, 9}));
  EXPECT_FALSE(y.requires_grad() || change.requires_grad() || x.requires_grad());
  const auto squares = [&](const Tensor& at) { return sum(pow(times(at), 2)); };
  EXPECT_TRUE(is_close(hessian(squares, x), 2 * matmul(matrix.transpose(0, 1), matrix)));
}

TEST_P(Derivatives, NestForTheHessianOfEachRowInACompiledStep) {
  const auto cubic = [](const Tensor& x) { return x.select(1, 0) * pow(x.select(1, 1), 2); };
  const auto slopes = [&](const Tensor& x) { return batch_jacobian(cubic, x, {.create_graph = true}); };
  auto step = compile([&](const Tensor& x) { return batch_jacobian(slopes, x); }, {.fixed = true});
  EXPECT_TRUE(has_values(step(floats({1, 2, 3, 4}, {2, 2})), {0, 4, 4, 2, 0, 8, 8, 6}));
  EXPECT_TRUE(has_values(step(floats({0, 1, 1, 0}, {2, 2})), {0, 2, 2, 0, 0, 0, 0, 2}));
  EXPECT_EQ(step.stats().traces, 1);
}

TEST_P(Derivatives, DistributionsHaveTheirClosedForms) {
  const distributions::Categorical die({.probs = floats({1, 3, 0})});
  EXPECT_TRUE(has_values(die.log_prob(indices({1, 0})), {std::log(0.75), std::log(0.25)}));
  EXPECT_TRUE(has_values(die.entropy(), {-0.75 * std::log(0.75) - 0.25 * std::log(0.25)}));
  EXPECT_TRUE(has_values(amax(die.sample({500})), {1}));
  const distributions::Bernoulli coin({.logits = floats({0})});
  EXPECT_TRUE(has_values(coin.entropy(), {std::numbers::ln2}));
  const distributions::Normal bell(floats({1}), 2);
  EXPECT_TRUE(has_values(bell.log_prob(floats({3})), {-0.5 - std::log(2 * std::sqrt(2 * std::numbers::pi))}));
}

}  // namespace
}  // namespace kiln::test
