// Finite differences prove the rule in one dtype, for plain tensors. Its kernels differ by dtype and by layout, so the
// other gradients are held to that one.
#include <algorithm>

#include "checker.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"

namespace kiln::checking {
namespace {

class GradientCheck {
 public:
  GradientCheck(Checker& checker, const OpSample& sample, DType widest, Device device)
      : checker_(checker), record_(checker.op.record()), sample_(sample), device_(device), widest_(widest) {}

  void check_widest() const {
    TrialCheck check = check_of(sample_.sample, widest_);
    if (std::ranges::none_of(check.trial().inputs, &Trial::Input::is_tracked)) return;
    if (sample_.derived != nullptr) {
      if (sample_.derived->kind == Derived::Kind::resized && check.needs_differences(check.trial()))
        check_differences(check, 1);
      return;
    }
    const int64_t entries = check_differences(check, 1);
    checker_.report.gradient_entries += entries;
    if (checker_.options.gradient_order > 1 && entries > 0)
      checker_.report.second_gradient_entries += check_differences(check, 2);
    for (const Placement placement : {Placement::expanded, Placement::strided}) check.check_upstream_layout(placement);
    check.check_layout({Placement::strided});  // which a view, for one, may refuse
  }

  void check_narrow(DType dtype) const {
    const Sample sample = rounded(sample_.sample, dtype);
    TrialCheck check = check_of(sample, dtype);
    if (!check.has_gradients()) return;
    const Trial wide = tracked_trial(sample, widest_);
    check.check_values({wide, run(wide).effects, "the same rule", widest_});
    ++checker_.report.gradient_cases;
    check.check_upstream_layout(Placement::expanded);
  }

 private:
  /// The sample in `dtype`, with those inputs tracked that have a gradient.
  Trial tracked_trial(const Sample& sample, DType dtype) const {
    Trial trial = checker_.trial_of(in_dtype(sample, dtype), device_);
    trial.has_backward = true;
    for (int i = 0; i < std::ssize(sample.inputs); ++i) {
      trial.inputs[i].is_tracked = sample.inputs[i].defined() && sample.inputs[i].dtype() == DType::f64 &&
                                   std::ranges::count(record_.constant_inputs, i) == 0;
    }
    return trial;
  }

  TrialCheck check_of(const Sample& sample, DType dtype) const {
    Standards standards = checker_.standards(dtype, sample_.derived != nullptr);
    standards.is_backward_only = true;
    return {checker_, checker_.site_of(sample_, dtype, device_), tracked_trial(sample, dtype), standards};
  }

  /// The record's reference, for inputs on any device. It gives the op's first outputs.
  TensorList reference(const TensorList& inputs) const {
    const TensorList on_cpu = mapped(inputs, [](const Tensor& x) { return x.to(Device::cpu()); });
    return mapped(record_.reference(on_cpu, sample_.sample.attrs), [&](const Tensor& y) { return y.to(device_); });
  }

  /// Whether the differences are better taken of the reference: where the op has no f64, or a faulty kernel, whose
  /// mistake is not the rule's.
  bool prefers_reference(const TrialCheck& check) const {
    const auto is_faulty = [&](const Kernel& kernel) { return checker_.is_faulty(kernel, device_); };
    if (record_.reference == nullptr) return false;
    if (widest_ == DType::f64 && std::ranges::none_of(checker_.op.kernels(), is_faulty)) return false;
    TensorList given;
    checker_.error_from({}, [&] { given = reference(placed(sample_.sample.inputs, Device::cpu())); });
    return std::ranges::all_of(check.trial().fed, [&](size_t i) { return i < given.size() && given[i].defined(); });
  }

  /// Gives the number of entries that it checked.
  int64_t check_differences(TrialCheck& check, int order) const {
    GradcheckOptions options{.fast_mode = sample_.derived != nullptr};
    if (widest_ == DType::f64 && sample_.derived == nullptr) {
      options.atol = (order == 1 ? 1e-7 : 1e-6) * checker_.options.tolerance_scale;
      options.rtol = 1e-5 * checker_.options.tolerance_scale;
    }
    // A wrong first derivative would show again in the second, unless that is held to the rule's own.
    if ((order == 1 || (widest_ != DType::f64 && check.is_sound())) && prefers_reference(check))
      options.reference = [&](const TensorList& x) { return reference(x); };
    const GradcheckReport result = check.check_differences(check.trial(), options, order);
    if (result.method == GradcheckReport::Method::low_precision) {
      checker_.skip(What::dtype, concat("differences in f64, which the op does not run on ", device_,
                                        ": they were taken in ", widest_, ", with tolerances that suit it"));
    }
    return result.checked_entries;
  }

  Checker& checker_;
  const OpRecord& record_;
  const OpSample& sample_;
  Device device_;
  DType widest_;
};

std::optional<std::string> reason_to_skip(const Checker& checker) {
  if (checker.op.record().backward == nullptr) return "gradients: the op has no backward rule";
  if (checker.options.gradient_order == 0) return "gradients: `gradient_order` is 0";
  if (!checker.options.kernel.empty()) return "gradients: only one kernel was asked for";
  return {};
}

}  // namespace

void check_gradients(Checker& checker, const OpSample& sample, const std::vector<DType>& dtypes, Device device) {
  if (const auto reason = reason_to_skip(checker)) return checker.skip(What::gradient, *reason);
  if (checker.options.gradient_order == 1)
    checker.skip(What::second_gradient, "second derivatives: `gradient_order` is 1");
  const GradMode recording(true);
  const GradientCheck check(checker, sample, dtypes.front(), device);
  for (const DType dtype : dtypes) {
    const Site site = checker.site_of(sample, dtype, device);
    const auto error =
        checker.error_from(site, [&] { dtype == dtypes.front() ? check.check_widest() : check.check_narrow(dtype); });
    if (error && sample.derived == nullptr) checker.add(site, {Fault::wrong_gradient, *error});
  }
  if (device.is_cpu() && sample.derived == nullptr) check_against_derived(checker, sample);
}

}  // namespace kiln::checking
