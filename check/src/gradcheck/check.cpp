#include "check.h"

#include <iomanip>

#include "jacobian.h"
#include "kiln/kernel/require.h"
#include "pullbacks.h"
#include "src/trials/sandbox.h"

namespace kiln::detail::gradients {
namespace {

using Method = Report::Method;

constexpr int64_t max_jacobian_entries = int64_t{1} << 25;

/// Adds them to the report, and says whether there were any.
bool found(Report& report, const Mismatches& mismatches) {
  report.mismatches.insert(report.mismatches.end(), mismatches.begin(), mismatches.end());
  return !mismatches.empty();
}

Values outputs_at(const Subject& subject, const Subject::Point& point) {
  return subject.evaluate(1, [&](size_t) { return point; })[0];
}

/// Where outputs computed in f64 are further from the function's than its own rounding explains.
Mismatches compare_with_f64(const Subject& subject, const Values& wide, DType dtype) {
  const Precision precision = precision_of(dtype);
  const double cancellation = 4 * precision.roundoff() * std::min(typical_size(subject.variable_values(), 1), 1.0);
  const auto tolerance = [&](const Part& output) {
    return Tolerance{precision.atol * typical_size(output.of(wide), 1) + cancellation, precision.rtol};
  };
  return compare_outputs(Fault::reference_differs, subject, wide, tolerance,
                         "the function gives {a}, its reference {n}");
}

/// Whether outputs that are f64 in name have passed through a coarser dtype: at a point that uses all of f64's digits,
/// none of them does.
bool rounds_inside(const Subject& subject, Dice& dice) {
  const Values outputs = outputs_at(subject, subject.moved([&](const Part& /*variable*/, size_t i) {
    const double value = subject.variable_values()[i], share = 1e-9 * std::abs(dice.weight());
    return value == 0 ? share : value * (1 - share);
  }));
  const Precision f32 = precision_of(DType::f32);
  return std::ranges::any_of(outputs, [](double value) { return value != 0; }) &&
         std::ranges::all_of(outputs, [&](double value) { return f32.round(value) == value; });
}

/// Why the function cannot stand in f64 for itself; empty if it can.
std::string obstacle_to_widening(Subject& subject, DType dtype, Dice& dice) {
  subject.use(Method::widened);
  try {
    if (!compare_with_f64(subject, outputs_at(subject, {}), dtype).empty()) return "it gives other values";
    return rounds_inside(subject, dice) ? "its outputs have no more digits" : "";
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  }
}

Method choose_method(Subject& subject, const Problem& problem, const GradcheckOptions& options, Dice& dice,
                     Report& report) {
  if (problem.reference) return Method::reference;
  if (report.dtype == DType::f64) return Method::f64;
  if (options.precision.value_or(DType::f64) != DType::f64) return Method::low_precision;
  const std::string obstacle = obstacle_to_widening(subject, report.dtype, dice);
  if (obstacle.empty()) return Method::widened;
  report.notes.push_back(concat("f64 is no help (", obstacle,
                                ")\nfor a sharper check, pass captured tensors as inputs, or give a `reference`"));
  return Method::low_precision;
}

bool has_something_to_check(const Subject& subject, Report& report) {
  if (subject.variables().empty()) {
    report.notes.emplace_back("no input or parameter that has elements requires a gradient");
  } else if (subject.outputs().empty()) {
    report.notes.emplace_back(report.order == 1 ? "no output is floating and has elements"
                                                : "no gradient reaches an input");
  }
  return report.notes.empty();
}

bool has_fault(const Report& report, Fault fault) {
  return std::ranges::count(report.mismatches, fault, &Report::Mismatch::fault) > 0;
}

/// Adds those of the variables whose gradients are worth comparing.
void add_unspoiled(Report& report, const Subject& subject, Mismatches mismatches) {
  for (const Part& variable : subject.variables()) {
    if (is_spoiled(report, variable))
      std::erase_if(mismatches, [&](const Report::Mismatch& mismatch) { return mismatch.input == variable.number; });
  }
  found(report, mismatches);
}

void note_noise(const Subject& subject, const Repeats& repeats, Report& report) {
  const auto note = [&](const std::string& name, double noise) {
    if (!(noise > 0)) return;
    report.notes.push_back(concat("rounding noise: two runs differ by up to ", std::setprecision(2), noise, " in ",
                                  name, ", as atomic additions in another order do, which is no sign of a wrong rule"));
  };
  note("the outputs", repeats.output_noise);
  for (size_t v = 0; v < subject.variables().size(); ++v)
    note("the gradient of " + subject.variables()[v].name, repeats.gradient_noise[v]);
}

// Differences of outputs that are not finite, or do not repeat, mean nothing. Any other fault stops only the checks of
// its own variable.
void run_stages(const Problem& problem, const GradcheckOptions& options, bool in_f64, Report& report) {
  Subject subject(problem, in_f64);
  report.dtype = coarser(subject.dtype(), options.precision.value_or(DType::f64));
  if (!has_something_to_check(subject, report)) return;
  const int64_t columns = std::ssize(subject.variable_values()), rows = std::ssize(subject.output_values());
  require_in(problem.caller(), options.fast_mode || rows <= max_jacobian_entries / columns, "a Jacobian of ", rows,
             " by ", columns, " has more than ", max_jacobian_entries, " entries. Use fast_mode, or smaller inputs");
  if (found(report, check_outputs_finite(subject))) return;
  for (const std::string& name : subject.constant_outputs())
    report.notes.push_back(name + " requires no gradient, so it is not checked");
  const bool writes_operands = found(report, check_operands_unchanged(subject));

  Dice dice(options.seed);
  const std::vector<Pullbacks> pullbacks = sample_pullbacks(subject, dice);
  const Repeats repeats = check_repeatable(subject, pullbacks, options.nondet_tol);
  if (found(report, repeats.mismatches) && repeats.mismatches[0].input < 0) return;
  note_noise(subject, repeats, report);
  add_unspoiled(report, subject, check_gradients_finite(subject, pullbacks));
  if (std::ranges::all_of(subject.variables(), [&](const Part& variable) { return is_spoiled(report, variable); }))
    return;

  report.method = choose_method(subject, problem, options, dice, report);
  subject.use(report.method);
  Values centre = outputs_at(subject, {});
  if (report.method == Method::reference) found(report, compare_with_f64(subject, centre, report.dtype));

  const Differences differences(subject, std::move(centre),
                                report.method == Method::low_precision ? report.dtype : DType::f64, options.eps, dice);
  Jacobian jacobian{subject, differences, pullbacks, {}};
  jacobian.tolerances = choose_tolerances(jacobian, report.dtype, options, repeats, dice);
  report.eps = differences.largest_step();
  report.rtol = jacobian.tolerances[0][0].rtol;
  for (const std::vector<Tolerance>& by_output : jacobian.tolerances) {
    for (const Tolerance& tolerance : by_output) report.atol = std::max(report.atol, tolerance.atol);
  }

  compare_jacobian(jacobian, dice, report);
  if (!has_fault(report, Fault::wrong_gradient))
    add_unspoiled(report, subject, check_outputs_together(subject, pullbacks, jacobian.tolerances));
  // A write into an upstream gradient with strides of 0 would only show again.
  if (!writes_operands) add_unspoiled(report, subject, check_upstream_layouts(subject, pullbacks, jacobian.tolerances));
  if (report.unresolved_entries > 0 && !subject.refusal().empty())
    report.notes.push_back(concat("near the inputs, the function threw: ", subject.refusal()));
}

Report check_as(const Problem& problem, const GradcheckOptions& options, bool in_f64) {
  Report report{.order = problem.order, .fast_mode = options.fast_mode};
  try {
    run_stages(problem, options, in_f64, report);
  } catch (const BackwardError& error) {
    Report::Mismatch& mismatch = report.mismatches.emplace_back();
    mismatch.fault = Fault::backward_threw;
    mismatch.message = concat(problem.order == 1 ? "backward" : "differentiating twice", " failed: ", error.what());
  }
  return report;
}

Mismatches find_uncleared(const Problem& problem) {
  try {
    return check_initialized(Subject(problem, false));
  } catch (const Error&) {
    return {};  // the poison was refused, or memory is too short for guards: the first findings stand
  }
}

}  // namespace

Report check(const Problem& problem, const GradcheckOptions& options) {
  const RandomState random = random_state();
  const auto check_anew = [&](bool in_f64) {
    set_random_state(random);
    return check_as(problem, options, in_f64);
  };
  Report report = check_anew(false);
  if (report.mismatches.empty() || has_fault(report, Fault::backward_threw)) return report;

  set_random_state(random);
  if (const Mismatches uncleared = find_uncleared(problem); !uncleared.empty()) {
    // With zeros in all new memory, what else is wrong can show.
    checking::Sandbox().watch([&] { report = check_anew(false); });
    report.mismatches.insert(report.mismatches.begin(), uncleared.begin(), uncleared.end());
    return report;
  }
  if (report.method == Method::widened && check_anew(true).ok())
    report.notes.push_back(
        concat("with the gradient in f64 too it passes, so look at the ", report.dtype, " kernels and their rounding"));
  return report;
}

}  // namespace kiln::detail::gradients
