#pragma once

#include <algorithm>
#include <cmath>

#include "subject.h"

namespace kiln::detail::gradients {

using Fault = Report::Fault;
using Mismatches = std::vector<Report::Mismatch>;

/// How far a derivative of one output by one variable may be off.
struct Tolerance {
  double atol = 0, rtol = 0;
  double scale = 0;  // a typical derivative
  /// What `atol` shrinks to for a gross error, such as a wrong sign, which a small derivative must not get away with.
  double least_atol = INFINITY;

  double at(double value) const { return atol + rtol * std::abs(value); }
  /// A derivative of 0 is no gross error: that is what a saturated function's rounds to.
  Tolerance between(double analytic, double numeric) const {
    const double larger = std::max(std::abs(analytic), std::abs(numeric));
    const bool is_gross = analytic != 0 && std::abs(analytic - numeric) >= 0.4 * larger;
    return {is_gross ? std::min(atol, least_atol) : atol, rtol, scale, least_atol};
  }
  /// Whether a comparison at `value` can show anything, given this error in the differences.
  bool resolves(double value, double error) const { return error <= std::max(std::abs(value), scale) / 4; }
};

/// An element of a variable or of an output; or all of one, or none.
struct Place {
  const Part* part = nullptr;
  int64_t index = -1;
};

Report::Entry entry_at(Place variable, Place output, double analytic, double numeric);

/// Such as "d output 0[1] / d head.weight[2, 0]".
std::string place_of(const Report::Entry& entry);

/// Gives the message: where, then `what`, in which "{a}" and "{n}" stand for the two values.
Report::Mismatch mismatch_of(Fault fault, const Report::Entry& entry, std::string_view what, int64_t count);

/// Sets the diagnosis, and adds it to the message.
void add_diagnosis(Report::Mismatch& mismatch, Report::Diagnosis diagnosis, double factor, int order);

/// Whether the report has a mismatch of this variable that leaves its gradient not worth comparing.
bool is_spoiled(const Report& report, const Part& variable);

/// The place at which two lists differ most, of those where they differ by more than is allowed.
struct WorstDifference {
  int64_t index = -1;
  int64_t count = 0;

  /// With `may_be_not_finite`, a NaN or an infinity agrees with its like.
  WorstDifference(std::span<const double> values, std::span<const double> wanted, const Tolerance& tolerance,
                  bool may_be_not_finite = true);
};

}  // namespace kiln::detail::gradients
