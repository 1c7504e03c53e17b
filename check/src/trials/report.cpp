#include <algorithm>
#include <iomanip>
#include <ostream>

#include "kiln/check_op.h"
#include "kiln/detail/counted.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

using detail::concat;
using detail::counted;

std::string indented(std::string_view text, const char* indent) {
  std::string result;
  for (const char c : text) result += c == '\n' ? concat('\n', indent) : std::string(1, c);
  return result;
}

void print(std::ostream& out, const CheckOpReport::Finding& finding) {
  out << "\n  " << finding.fault;
  if (!finding.kernel.empty()) out << " in kernel \"" << finding.kernel << '"';
  if (finding.device) out << " on " << *finding.device;
  if (finding.dtype) out << ", " << *finding.dtype;
  if (finding.sample >= 0) out << ", sample " << finding.sample;
  if (finding.cases > 1) out << " (and " << counted(finding.cases - 1, "more case") << ')';
  out << ":\n    " << indented(finding.message, "    ");
}

void print(std::ostream& out, const CheckOpReport::CheckedKernel& kernel) {
  if (kernel.cases == 0) return;
  out << "\n  ran \"" << kernel.name << "\" on " << kernel.device << ": " << counted(kernel.cases, "case");
  for (size_t i = 0; i < kernel.dtypes.size(); ++i) out << (i == 0 ? " in " : " ") << kernel.dtypes[i];
  out << ", " << counted(kernel.replays, "replay");
  if (!kernel.reference.empty()) out << ", against " << kernel.reference;
}

void print(std::ostream& out, const CheckOpReport::Timing& timing) {
  out << "\n  timed \"" << timing.kernel << "\" on " << timing.device << ", " << timing.inputs << ": "
      << concat(std::fixed, std::setprecision(1), timing.microseconds, " us, floor ", timing.floor_microseconds,
                " us (", std::setprecision(0), 100 * timing.floor_microseconds / timing.microseconds, "%)");
}

}  // namespace

bool CheckOpReport::ok() const { return findings.empty() && cases > 0; }

bool CheckOpReport::has(Fault fault) const { return std::ranges::count(findings, fault, &Finding::fault) > 0; }

std::string CheckOpReport::text() const { return concat(*this); }

std::string_view to_string(CheckOpReport::Fault fault) {
  constexpr std::string_view names[] = {
      "wrong_values",   "wrong_layout",          "unwritten_output", "reads_uninitialized", "reads_outside",
      "writes_outside", "modified_input",        "tickets_left",     "not_repeatable",      "wrong_replay",
      "wrong_gradient", "wrong_second_gradient", "kernel_threw",     "unreached_kernel",    "faulty_record",
      "not_finite",     "could_not_fail"};
  return names[static_cast<int>(fault)];
}

std::ostream& operator<<(std::ostream& out, CheckOpReport::Fault fault) { return out << to_string(fault); }

std::ostream& operator<<(std::ostream& out, const CheckOpReport& report) {
  out << (report.op.empty() ? "check_function" : "check_op ") << report.op << ": ";
  if (report.ok()) {
    out << "passed, on " << counted(report.samples, "sample");
    if (report.harder_samples > 0) out << ", " << counted(report.harder_samples, "harder one");
    if (report.empty_samples > 0) out << " and " << counted(report.empty_samples, "emptied copy", "emptied copies");
  } else {
    out << "FAILED, "
        << (report.findings.empty() ? "as nothing could run" : counted(std::ssize(report.findings), "fault"));
  }
  for (const CheckOpReport::Finding& finding : report.findings) print(out, finding);
  for (const std::string& note : report.notes) out << "\n  " << indented(note, "    ");
  if (report.op.empty()) out << "\n  ran " << counted(report.cases, "case");
  for (const CheckOpReport::CheckedKernel& kernel : report.kernels) print(out, kernel);
  if (report.view_cases > 0) out << "\n  made " << counted(report.view_cases, "view");
  if (report.gradient_entries > 0) {
    out << "\n  gradients: " << report.gradient_entries << " first and " << report.second_gradient_entries
        << " second derivatives against differences, " << counted(report.gradient_cases, "case")
        << " in other dtypes and layouts";
  }
  for (const CheckOpReport::Timing& timing : report.timings) print(out, timing);
  for (const CheckOpReport::Skipped& skipped : report.skipped)
    out << "\n  not checked: " << indented(skipped.reason, "    ");
  return out;
}

}  // namespace kiln
