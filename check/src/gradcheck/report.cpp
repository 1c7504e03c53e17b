#include <iomanip>
#include <ostream>
#include <ranges>
#include <sstream>

#include "findings.h"
#include "kiln/detail/counted.h"
#include "kiln/gradcheck.h"
#include "kiln/kernel/require.h"

namespace kiln {
namespace {

using detail::counted;
using Method = GradcheckReport::Method;

std::string describe_kinks(const GradcheckReport& report) {
  std::ostringstream out;
  out << std::setprecision(4) << counted(report.kink_count, "kink")
      << " skipped, where the function has no derivative and no rule is to blame";
  for (const GradcheckReport::Kink& kink : report.kinks | std::views::take(3)) {
    out << '\n'
        << detail::gradients::place_of(kink) << ": the slope is " << kink.left + 0.0 << " on the left and "
        << kink.right + 0.0 << " on the right; backward gives " << kink.analytic + 0.0;
  }
  return out.str();
}

std::string describe_method(const GradcheckReport& report) {
  std::ostringstream out;
  out << (report.fast_mode ? "random projections" : "full Jacobian") << " in " << report.dtype
      << ", against differences ";
  if (report.method == Method::f64) out << "in f64";
  if (report.method == Method::widened) out << "of the same function in f64";
  if (report.method == Method::reference) out << "of the reference in f64";
  if (report.method == Method::low_precision) out << "in " << report.dtype << " with a step and tolerances to suit";
  out << std::setprecision(2) << " (eps " << report.eps << ", atol " << report.atol << ", rtol " << report.rtol << ')';
  return out.str();
}

}  // namespace

std::string_view to_string(GradcheckReport::Method method) {
  constexpr std::string_view names[] = {"f64", "widened", "reference", "low_precision"};
  return names[static_cast<int>(method)];
}

std::string_view to_string(GradcheckReport::Fault fault) {
  constexpr std::string_view names[] = {"wrong_gradient",    "not_finite",     "not_repeatable", "upstream_layout",
                                        "reference_differs", "backward_threw", "modified_input", "reads_uninitialized"};
  return names[static_cast<int>(fault)];
}

std::string_view to_string(GradcheckReport::Diagnosis diagnosis) {
  constexpr std::string_view names[] = {"none", "constant_factor",  "sign_flipped", "transposed",
                                        "zero", "upstream_ignored", "overwritten"};
  return names[static_cast<int>(diagnosis)];
}

std::ostream& operator<<(std::ostream& out, GradcheckReport::Method method) { return out << to_string(method); }

std::ostream& operator<<(std::ostream& out, GradcheckReport::Fault fault) { return out << to_string(fault); }

std::ostream& operator<<(std::ostream& out, GradcheckReport::Diagnosis diagnosis) {
  return out << to_string(diagnosis);
}

std::string GradcheckReport::text() const {
  std::ostringstream out;
  const auto line = [&](std::string_view text) {
    out << "\n  ";
    for (const char letter : text) out << letter << (letter == '\n' ? "    " : "");
  };
  out << (order == 2 ? "gradgradcheck " : "gradcheck ");
  if (ok()) {
    out << "passed: " << counted(checked_entries, "derivative agrees", "derivatives agree");
  } else {
    out << (mismatches.empty() ? "failed: nothing to check" : "failed");
  }
  for (const Mismatch& mismatch : mismatches) line(mismatch.message);
  if (kink_count > 0) line(describe_kinks(*this));
  if (unresolved_entries > 0)
    line(detail::concat(counted(unresolved_entries, "derivative"),
                        " skipped, for which no step gave a clear difference"));
  for (const std::string& note : notes) line(note);
  if (eps > 0) line(describe_method(*this));
  return out.str();
}

std::ostream& operator<<(std::ostream& out, const GradcheckReport& report) { return out << report.text(); }

}  // namespace kiln
