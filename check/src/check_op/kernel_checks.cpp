// What a kernel goes through beyond what any function does: it may decline a layout, an elementwise one is handed its
// output, and it must give the same results when `compile` replays it.
#include "checker.h"
#include "kiln/compile.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"
#include "kiln/ops/arithmetic.h"
#include "kiln/ops/factory.h"

namespace kiln::checking {
namespace {

/// One kernel on one sample in one dtype.
class KernelCase {
 public:
  KernelCase(Checker& checker, const OpSample& sample, DType dtype, const Kernel& kernel, Device device)
      : checker_(checker),
        op_(checker.op),
        kernel_(kernel),
        device_(device),
        derived_(sample.derived),
        sample_(in_dtype(sample.sample, dtype)),
        site_(checker.site_of(sample, dtype, device, &kernel)),
        standards_(checker.standards(dtype, derived_ != nullptr)) {}

  std::optional<int64_t> check(std::optional<OpReference> reference, bool is_thorough, int& replays) {
    std::optional<TrialCheck> check;
    const auto error = checker_.error_from(site_, [&] {
      if (accepts({})) check.emplace(checker_, site_, checker_.trial_of(sample_, device_, &kernel_), standards_);
    });
    const bool is_extreme = derived_ != nullptr && derived_->is_extreme();
    if (error && !is_extreme) checker_.add(site_, Checker::flaw_from(*error, Fault::kernel_threw));
    if (!check) return {};
    if (reference) {
      if (is_extreme) relax_for(derived_->kind, reference->effects, check->effects());
      if (reference->kernel == &kernel_) reference->name = "the same kernel";
      check->check_values(*reference);
    }
    if (derived_ == nullptr) {
      checker_.survives(site_, Fault::kernel_threw, [&] { check_layouts(*check, is_thorough); });
      if (!checker_.is_faulty(kernel_, device_))
        checker_.survives(site_, Fault::kernel_threw, [&] { check_unguarded(*check); });
      if (is_thorough && !checker_.is_faulty(kernel_, device_))
        replays += static_cast<int>(checker_.survives(site_, Fault::wrong_replay, [&] { check_replay(*check); }));
    }
    return output_elements(check->effects());
  }

 private:
  /// Whether inference and the kernel take this arrangement, of the inputs and perhaps of the output too.
  bool accepts(const Arrangement& arrangement, bool with_output = false) const {
    std::optional<Call> call = try_infer(op_, stand_ins(sample_.inputs, arrangement, device_), sample_.attrs);
    if (call && with_output)
      detail::CallAccess::outputs(*call) = stand_ins(call->outputs(), arrangement, call->output().device());
    return call && would_run(kernel_, *call);
  }

  /// The call through `Op::into`, with the output as a last input. Only an elementwise op is ever given one that it did
  /// not lay out itself.
  Trial writing_trial(const TrialCheck& check) const {
    const Tensor output = try_infer(op_, stand_ins(sample_.inputs, {}, device_), sample_.attrs)->output();
    Trial trial = check.trial();
    const Tensor values = zeros_like(stand_ins({output}, {}, Device::cpu())[0]);
    trial.inputs.push_back({values, output.device(), name_in(trial.output_names, "output", 0), false, true});
    trial.function = [this](const TensorList& operands) {
      const ForceKernel force(op_.name(), kernel_.name);
      op_.into(operands.back(), {operands.begin(), operands.end() - 1}, sample_.attrs);
      return TensorList();
    };
    return trial;
  }

  void check_layouts(TrialCheck& check, bool one_by_one) const {
    std::optional<TrialCheck> writing;
    if (op_.record().elementwise && check.is_sound() && check.effects().size() == 1 &&
        check.effects().contains({Role::output, 0}))
      writing.emplace(checker_, site_, writing_trial(check), standards_);
    for (const Arrangement& arrangement : arrangements_for(check.trial(), kernel_.strided, one_by_one)) {
      const bool with_output = writing && arrangement.input == Arrangement::all;
      if (!accepts(arrangement, with_output)) continue;
      if (const auto error = (with_output ? *writing : check).check_layout(arrangement)) fail(*error);
    }
  }

  /// Adds the outputs and written inputs of a call outside the sandbox that differ from those inside it.
  void compare(TrialCheck& check, const TensorList& outputs, const TensorList& inputs, Fault fault, const char* before,
               const char* after) const {
    Effects effects;
    for (const auto& [key, result] : check.effects())
      add_result(effects, key.first, key.second, result.operand,
                 (key.first == Role::output ? outputs : inputs)[key.second]);
    for (const auto& [result, text] : differences(effects, check.effects(), standards_.tolerance))
      check.add({fault, concat(before, text, after), result->operand});
  }

  // On allocations of the exact size, a sanitizer sees stray reads whose values go unused.
  void check_unguarded(TrialCheck& check) const {
    const TensorList inputs = placed(sample_.inputs, device_);
    compare(check, check.trial().function(inputs), inputs, Fault::not_repeatable, "called again, ", "");
  }

  // The trace and the capture see other values than the replay that counts, so whatever they freeze shows.
  void check_replay(TrialCheck& check) const {
    const GradcheckFunction& function = check.trial().function;
    TensorList decoys = mapped(sample_.inputs, [](const Tensor& x) { return holds_floats(x) ? x * 0.5 : x; });
    if (checker_.error_from(site_, [&] { run(check.trial().with(decoys)); }))
      decoys = sample_.inputs;  // the op refuses such values
    const TensorList inputs = placed(decoys, device_);
    auto step = compile([&] { return function(inputs); });
    step();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) inputs[i].copy_(sample_.inputs[i]);
    }
    compare(check, step(), inputs, Fault::wrong_replay, "replayed on new values, ",
            "\na kernel must queue all its work on `call.stream()`, and keep no values on the host");
  }

  Checker& checker_;
  const Op& op_;
  const Kernel& kernel_;
  Device device_;
  const Derived* derived_;
  Sample sample_;
  Site site_;
  Standards standards_;
};

}  // namespace

std::optional<int64_t> check_kernel(Checker& checker, const OpSample& sample, DType dtype, const Kernel& kernel,
                                    const std::optional<OpReference>& reference, bool is_thorough,
                                    CheckOpReport::CheckedKernel& tally) {
  const int before = checker.report.cases;
  const auto elements =
      KernelCase(checker, sample, dtype, kernel, tally.device).check(reference, is_thorough, tally.replays);
  tally.cases += checker.report.cases - before;
  if (reference && reference->kernel != &kernel) tally.verified_cases += checker.report.cases - before;
  return elements;
}

}  // namespace kiln::checking
