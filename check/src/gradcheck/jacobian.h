#pragma once

#include "pullbacks.h"

namespace kiln::detail::gradients {

/// A column's slopes, weighted by an upstream gradient and added: what backward should give for that element.
struct Projection {
  double value = 0;
  double size = 0;          // that the value would have, if its terms did not cancel
  double likely_error = 0;  // enough for a suspicion
  double error = 0;         // enough for blame
  double doubt = 0;         // the largest of the terms'
  double kink = 0;          // the share of the error that kinks cause
  double step = 0;          // the longest that moved an output

  Projection(std::span<const Slope> slopes, const Values& upstream);
  /// How far the gradient may be from `value`.
  double slack(const Tolerance& tolerance) const { return tolerance.at(std::max(std::abs(value), 2 * size)) + error; }
};

Values one_hot(const Part& output, int64_t index);

/// Both sides of the comparison.
struct Jacobian {
  const Subject& subject;
  const Differences& differences;
  const std::vector<Pullbacks>& pullbacks;
  Tolerances tolerances;
  mutable std::vector<Subject::Run> nudged_runs = {};  // for `jitter`

  /// The slopes of all outputs by some elements of one variable, from as many steps as each needs.
  std::vector<Slopes> columns(size_t variable, std::span<const int64_t> indices) const;
  /// What backward gives all variables for a one-hot upstream gradient at each of these elements of one output.
  std::vector<Values> rows(size_t output, std::span<const int64_t> indices) const;
  /// How unevenly backward's gradient of one element changes, within two steps of it.
  double unevenness(size_t variable, int64_t index, size_t output, const Values& upstream, double step) const;
  /// How far that gradient moves from `value` when all variables move by a unit or two in their last place. That
  /// rounds everything on the way anew, and so shows how much of the value is rounding.
  double jitter(size_t variable, int64_t index, size_t output, const Values& upstream, double value) const;
};

/// Sets the defaults from the sizes of each gradient and output. `dtype` is the coarsest that the gradient runs in.
Tolerances choose_tolerances(const Jacobian& jacobian, DType dtype, const GradcheckOptions& options,
                             const Repeats& repeats, Dice& dice);

/// Compares the two sides, whole or by projections, and fills in the report's counts, kinks and mismatches.
void compare_jacobian(const Jacobian& jacobian, Dice& dice, Report& report);

/// Names the pattern of a wrong gradient, if it has a plain one. `column` and `row` are a wrong entry; the row may be
/// -1.
void diagnose(const Jacobian& jacobian, size_t variable, size_t output, int64_t column, int64_t row, Dice& dice,
              int order, Report::Mismatch& mismatch);

}  // namespace kiln::detail::gradients
