#include "findings.h"

#include <iomanip>

#include "kiln/kernel/require.h"

namespace kiln::detail::gradients {
namespace {

constexpr std::string_view words_for(Report::Diagnosis diagnosis) {
  switch (diagnosis) {
    case Report::Diagnosis::constant_factor: return "off by a constant factor: backward gives the true gradient times ";
    case Report::Diagnosis::sign_flipped: return "sign flipped: backward gives the negative of the true gradient";
    case Report::Diagnosis::transposed: return "transposed: the values are right, but in one another's places";
    case Report::Diagnosis::zero: return "zero: no gradient arrives. A rule leaves this input out, or it is detached";
    case Report::Diagnosis::upstream_ignored:
      return "upstream gradient ignored: backward gives the same, whatever gradient it is handed";
    case Report::Diagnosis::overwritten:
      return "overwritten where it should accumulate: of several contributions to an element, only one is kept";
    default: return "";
  }
}

std::string element(const std::string& name, const Shape& index) { return index.empty() ? name : concat(name, index); }

}  // namespace

Report::Entry entry_at(Place variable, Place output, double analytic, double numeric) {
  Report::Entry entry{.analytic = analytic, .numeric = numeric};
  if (variable.part != nullptr) {
    entry.input = variable.part->number;
    entry.input_name = variable.part->name;
    entry.input_index = variable.part->index(variable.index);
  }
  if (output.part != nullptr) {
    entry.output = output.part->number;
    entry.output_name = output.part->name;
    if (output.index >= 0) entry.output_index = output.part->index(output.index);
  }
  return entry;
}

Report::Mismatch mismatch_of(Fault fault, const Report::Entry& entry, std::string_view what, int64_t count) {
  std::string text(what);
  for (const auto& [mark, value] : {std::pair("{a}", entry.analytic), std::pair("{n}", entry.numeric)}) {
    if (const size_t at = text.find(mark); at != std::string::npos)
      text.replace(at, 3, std::isnan(value) ? "NaN" : concat(std::setprecision(7), value == 0 ? 0.0 : value));
  }
  Report::Mismatch mismatch{entry};
  mismatch.fault = fault;
  mismatch.wrong_entries = count;
  const bool is_of_input = fault == Fault::modified_input && entry.input >= 0;  // and of no derivative
  mismatch.message = concat(is_of_input ? element(entry.input_name, entry.input_index) : place_of(entry), ": ", text,
                            count > 1 ? concat(" (the worst of ", count, ")") : "");
  return mismatch;
}

void add_diagnosis(Report::Mismatch& mismatch, Report::Diagnosis diagnosis, double factor, int order) {
  if (diagnosis == Report::Diagnosis::none) return;
  mismatch.diagnosis = diagnosis;
  mismatch.factor = factor;
  mismatch.message += concat('\n', words_for(diagnosis));
  if (diagnosis == Report::Diagnosis::constant_factor) {
    mismatch.message += concat(std::setprecision(4), factor);
    const double inverse = std::round(1 / factor);
    if (std::abs(inverse) > 1 && std::abs(inverse * factor - 1) < 1e-3)
      mismatch.message += concat(" (1/", inverse, ')');
  }
  if (diagnosis == Report::Diagnosis::zero && order == 2)
    mismatch.message += ". A rule that detaches, or works under NoGrad, cannot be differentiated again";
}

std::string place_of(const Report::Entry& entry) {
  const std::string output =
      entry.output < 0 ? "all outputs" : element(entry.output_name, entry.output_index.value_or(Shape()));
  return entry.input < 0 ? output : concat("d ", output, " / d ", element(entry.input_name, entry.input_index));
}

bool is_spoiled(const Report& report, const Part& variable) {
  return std::ranges::any_of(report.mismatches, [&](const Report::Mismatch& mismatch) {
    return mismatch.input == variable.number &&
           (mismatch.fault == Fault::not_finite || mismatch.fault == Fault::not_repeatable);
  });
}

WorstDifference::WorstDifference(std::span<const double> values, std::span<const double> wanted,
                                 const Tolerance& tolerance, bool may_be_not_finite) {
  double worst = -1;
  for (size_t i = 0; i < values.size(); ++i) {
    const double difference = std::abs(values[i] - wanted[i]);
    if (std::isfinite(difference) && difference <= tolerance.at(wanted[i])) continue;
    if (may_be_not_finite && (values[i] == wanted[i] || (std::isnan(values[i]) && std::isnan(wanted[i])))) continue;
    ++count;
    if (difference <= worst || std::isnan(worst)) continue;
    worst = difference;
    index = static_cast<int64_t>(i);
  }
}

}  // namespace kiln::detail::gradients
