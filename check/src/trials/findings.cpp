#include <cmath>
#include <exception>

#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "kiln/stream.h"
#include "trial_check.h"

namespace kiln::checking {
namespace {

/// After an illegal access every call fails, whereas a bad index is reported once.
bool is_lost(Device device) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    try {
      Stream::current(device).synchronize();
      return false;
    } catch (const Error&) {
      continue;
    }
  }
  return true;
}

}  // namespace

void validate_options(const char* caller, int gradient_order, double tolerance_scale) {
  detail::forbid_in_trace(caller);
  require_in(caller, gradient_order >= 0 && gradient_order <= 2, "gradient_order is ", gradient_order,
             " but must be 0, 1 or 2");
  require_in(caller, tolerance_scale > 0 && std::isfinite(tolerance_scale), "tolerance_scale is ", tolerance_scale,
             " but must be positive and finite");
}

std::string describe_sample(const TensorList& inputs, const std::string& how) {
  return concat("inputs", how.empty() ? "" : ", ", how, ": ", describe(inputs));
}

void Findings::add(const Site& site, const Flaw& flaw) {
  if (has_lost_device) return;
  for (CheckOpReport::Finding& known : report.findings) {
    if (known.fault != flaw.fault || known.operand != flaw.operand) continue;
    if (known.kernel != site.kernel || known.device != site.device) continue;
    ++known.cases;
    return;
  }
  std::string message = flaw.message;
  if (flaw.fault == Fault::modified_input && !flaw.is_in_backward)
    message +=
        report.op.empty() ? "\nif that is meant, list it in `mutates_args`" : "\nthat needs `will_write` in `infer`";
  if (!site.inputs.empty()) message += '\n' + site.inputs;
  report.findings.push_back({flaw.fault, site.kernel, site.device, site.dtype, site.sample, message, 1, flaw.operand});
}

void Findings::skip(What what, const std::string& reason) {
  if (!has_lost_device && std::ranges::count(report.skipped, reason, &CheckOpReport::Skipped::reason) == 0)
    report.skipped.push_back({what, reason});
}

std::optional<std::string> Findings::error_from(const Site& site, const std::function<void()>& body) {
  if (has_lost_device) return "the GPU is unusable";
  try {
    body();
    return {};
  } catch (const std::exception& error) {
    if (site.device && is_lost(*site.device)) {
      add(site, {Fault::kernel_threw, concat(error.what(), "\nthat has left the GPU unusable, as a wild or ",
                                             "misaligned address does, so the check ends here")});
      has_lost_device = true;
    }
    return error.what();
  }
}

}  // namespace kiln::checking
