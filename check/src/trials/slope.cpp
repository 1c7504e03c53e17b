#include <cmath>

#include "kiln/ops/factory.h"
#include "trial.h"

namespace kiln::checking {

bool is_right_along_a_line(const Trial& trial, const Outcome& centre, size_t input) {
  const Tensor& given = trial.inputs[input].values;
  const auto gradient = centre.effects.find({Role::gradient, input});
  if (given.dtype() != DType::f64 || gradient == centre.effects.end()) return false;

  const std::vector<double> values = given.to_vector<double>();
  const double least = typical_size(values, 0.5) / 8;
  Dice dice(trial.seed);
  std::vector<double> steps(values.size());
  for (size_t i = 0; i < values.size(); ++i) steps[i] = 0x1p-23 * std::max(std::abs(values[i]), least) * dice.weight();
  const auto outputs_at = [&](double sign) {
    std::vector<double> moved = values;
    for (size_t i = 0; i < moved.size(); ++i) moved[i] += sign * steps[i];
    Trial other = trial;
    other.has_backward = false;
    other.inputs[input].values = empty_like(given).copy_(tensor(moved, given.shape()));
    return run(other).effects;
  };
  const Effects after = outputs_at(1), before = outputs_at(-1);

  double miss = 0, squares = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const double term = 2 * steps[i] * gradient->second.values[i];
    miss += term;
    squares += term * term;
  }
  for (const size_t output : centre.fed) {
    const Result &high = after.at({Role::output, output}), &low = before.at({Role::output, output});
    const Shape& shape = centre.effects.at({Role::output, output}).tensor.shape();
    if (high.tensor.shape() != shape || low.tensor.shape() != shape) return false;
    const std::vector<double> upstream = upstream_for(trial, output, shape, DType::f64).to_vector<double>();
    for (size_t i = 0; i < upstream.size(); ++i) miss -= upstream[i] * (high.values[i] - low.values[i]);
  }
  return std::abs(miss) <= 1e-4 * std::sqrt(squares);
}

}  // namespace kiln::checking
