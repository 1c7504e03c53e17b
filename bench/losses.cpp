#include "losses.h"

#include <algorithm>
#include <cmath>

#include "problems/problem.h"

namespace bench {

void check_losses(const Losses& losses, const Losses& eager, double chance) {
  expect_near("the loss", 0, losses.at(0), 1.9 * chance, chance);
  for (int i = 0; i < std::ssize(losses); ++i) {
    if (!std::isfinite(losses[i] - eager[i])) throw Error("a loss is not finite at " + std::to_string(i));
  }
  for (int i = 0; i < std::min<int64_t>(close_steps, std::ssize(losses)); ++i) {
    const double limit = loss_tolerance * std::max(chance, eager[i]);
    expect_near("the loss", i, losses[i], eager[i], limit);
    if (i > 0 && eager[i] > eager[i - 1] + limit) break;
  }
  if (losses.back() > 0.98 * losses.front()) {
    throw Error("the loss does not fall: from " + std::to_string(losses.front()) + " to " +
                std::to_string(losses.back()));
  }
}

void check_repeat(const Losses& losses, const Losses& again) {
  for (int i = 0; i < std::ssize(losses); ++i) {
    expect_near("the change of the loss in a second run", i, again[i] - losses[i], 0, 0);
  }
}

double largest_gap(const Losses& a, const Losses& b) {
  double gap = 0;
  for (size_t i = 0; i < a.size(); ++i) gap = std::max(gap, std::abs(a[i] - b[i]));
  return gap;
}

double drift(const Losses& a, const Losses& b) {
  const auto best = [](const Losses& run, int steps) { return *std::min_element(run.begin(), run.begin() + steps); };
  double most = 0;
  for (int steps = 1; steps <= std::ssize(a); ++steps) {
    const int fewer = steps - steps / 5;
    most = std::max({most, best(a, steps) - best(b, fewer), best(b, steps) - best(a, fewer)});
  }
  return most;
}

}  // namespace bench
