#pragma once

#include <array>

#include "differences.h"
#include "findings.h"

namespace kiln::detail::gradients {

/// A random upstream gradient for one output, and what backward makes of it for all variables.
struct Pullback {
  Values upstream;
  Values gradient;
};
using Pullbacks = std::array<Pullback, 3>;

/// For each output.
std::vector<Pullbacks> sample_pullbacks(const Subject& subject, Dice& dice);

/// Where the outputs of the first run differ from `values`.
Mismatches compare_outputs(Fault fault, const Subject& subject, const Values& values,
                           const std::function<Tolerance(const Part&)>& tolerance, std::string_view what);

/// These add the worst difference between two values of one output, or two gradients of one variable, and say whether
/// there was any.
bool compare_output(Mismatches& found, Fault fault, const Part& output, std::span<const double> values,
                    std::span<const double> wanted, const Tolerance& tolerance, std::string_view what);
bool compare_gradients(Mismatches& found, Fault fault, const Part& variable, const Part* output, const Values& gradient,
                       const Values& wanted, const Tolerance& tolerance, std::string_view what);

/// What a sum in another order may change in these values.
Tolerance reordering_of(std::span<const double> values, DType dtype);

/// How far from 0 rounding may leave a gradient whose terms cancel, such as that of a bias before a normalisation. Its
/// own values do not show how large those terms are, so this takes the gradients of all variables.
double cancellation_in(const Values& gradients, DType dtype);

// These checks need no differences: they hold the backward pass to itself.

Mismatches check_outputs_finite(const Subject& subject);
Mismatches check_gradients_finite(const Subject& subject, const std::vector<Pullbacks>& pullbacks);

/// How two runs differ.
struct Repeats {
  Mismatches mismatches = {};
  /// The largest difference that was allowed, in the outputs and in each variable's gradient.
  double output_noise = 0;
  Values gradient_noise = {};
};

/// Runs the function again, and the backward pass again on both tapes.
Repeats check_repeatable(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                         std::optional<double> nondet_tol);

/// Tolerances by variable, then by output.
using Tolerances = std::vector<std::vector<Tolerance>>;

/// Hands over upstream gradients as `sum`, `transpose` and `slice` make them.
Mismatches check_upstream_layouts(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                                  const Tolerances& tolerances);

/// Feeds all outputs at once, which must give the sum of feeding each.
Mismatches check_outputs_together(const Subject& subject, const std::vector<Pullbacks>& pullbacks,
                                  const Tolerances& tolerances);

// The checks of what a function does to memory, in side_effects.cpp.

/// Looks for writes into the variables, the outputs and the upstream gradients.
Mismatches check_operands_unchanged(Subject& subject);

/// Runs both passes on new memory that holds zeros, and on such that holds NaN.
Mismatches check_initialized(const Subject& subject);

}  // namespace kiln::detail::gradients
