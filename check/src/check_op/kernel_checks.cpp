// Runs each kernel on each sample, dtype and layout: first in guarded memory, and once that has shown it to be
// harmless, through the dispatcher and `compile`.
#include <algorithm>
#include <map>
#include <set>

#include "checker.h"
#include "kiln/compile.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"
#include "kiln/kernel_choice.h"
#include "kiln/ops/arithmetic.h"

namespace kiln::op_check {
namespace {

using detail::CallAccess;
using detail::concat;

/// Of an op's inputs, so many are laid out differently one at a time.
constexpr int most_single_inputs = 4;

/// f32 first, since it gets the checks that run in one dtype only.
std::vector<DType> dtypes_to_try(const CheckOpOptions& options, const Sample& sample) {
  if (!has_f64_input(sample)) return {DType::f64};
  std::vector<DType> dtypes = {DType::f32, DType::f64, DType::f16, DType::bf16};
  if (!options.dtypes.empty())
    std::erase_if(dtypes, [&](DType dtype) { return std::ranges::count(options.dtypes, dtype) == 0; });
  return dtypes;
}

/// One kernel on one trial in one dtype.
class KernelCase {
 public:
  KernelCase(Checker& checker, const Site& site, const Sample& sample, const std::optional<Reference>& reference,
             CheckOpReport::CheckedKernel& tally)
      : checker_(checker),
        site_(site),
        op_(checker.op),
        kernel_(*site.kernel),
        device_(*site.device),
        sample_(sample),
        reference_(reference),
        tally_(tally),
        tolerance_(checker.tolerance(coarser(*site.dtype, reference ? reference->dtype : DType::f64))) {}

  /// `thorough` adds the checks that need not be repeated in every dtype. Tells whether the kernel ran.
  bool check(bool thorough) {
    const int cases_before = tally_.cases;
    const auto passes = [&](Fault if_thrown, const auto& step) { return checker_.passes(site_, if_thrown, step); };
    bool is_sound = true;
    for (const Arrangement& arrangement : arrangements(thorough))
      is_sound = is_sound && passes(Fault::kernel_threw, [&] { return check_guarded(arrangement); });
    if (is_sound && wanted_ && !checker_.is_faulty(&kernel_, device_) &&
        passes(Fault::kernel_threw, [&] { return check_dispatched(); }) && thorough && !site_.trial->is_derived) {
      passes(Fault::wrong_replay, [&] { return check_replay(); });
    }
    return tally_.cases > cases_before;
  }

 private:
  std::vector<Arrangement> arrangements(bool thorough) const {
    if (site_.trial->is_derived) return {{}};
    std::vector<Arrangement> list = {{}, {Placement::offset}};
    if (kernel_.strided) list.insert(list.end(), {{Placement::strided}, {Placement::padded}, {Placement::transposed}});
    const int inputs = thorough ? std::min<int>(std::ssize(sample_.inputs), most_single_inputs) : 0;
    for (int i = 0; i < inputs; ++i) {
      const Tensor& input = sample_.inputs[i];
      if (!input.defined() || input.numel() == 0) continue;
      list.push_back({Placement::offset, i});
      if (!kernel_.strided || input.numel() == 1) continue;
      list.push_back({Placement::strided, i});
      if (is_floating(input.dtype())) list.push_back({Placement::expanded, i});  // indices may have to be distinct
    }
    return list;
  }

  /// The call, unless inference or the kernel refuses this arrangement.
  std::optional<Call> accepted(const Arrangement& arrangement) const {
    const std::optional<Call> call = try_infer(op_, stand_ins(sample_.inputs, arrangement, device_), sample_.attrs);
    return call && would_run(kernel_, *call) ? call : std::nullopt;
  }

  std::optional<GuardedCall> guarded(const Arrangement& arrangement, const TensorList& values) const {
    std::optional<Call> call = accepted(arrangement);
    if (!call) return {};
    // Only an elementwise op is ever given an output that it did not lay out itself, by `Op::into`.
    if (op_.record().elementwise && arrangement.input == Arrangement::all && call->outputs().size() == 1) {
      CallAccess::outputs(*call) = stand_ins(call->outputs(), arrangement, call->output().device());
      if (!would_run(kernel_, *call)) return {};
    }
    return GuardedCall(*call, kernel_, values);
  }

  std::optional<Flaw> check_guarded(const Arrangement& arrangement) {
    if (arrangement.placement == Placement::expanded) return check_expanded(arrangement);
    std::optional<GuardedCall> call = guarded(arrangement, sample_.inputs);
    if (!call) return {};
    ++tally_.cases;
    if (reference_ && reference_->kernel != &kernel_) ++tally_.verified_cases;
    if (wanted_) return check_layout(*call, arrangement, *wanted_);

    Outcome outcome = call->examine();
    if (!outcome.flaw && reference_) {
      if (const auto text = difference(outcome.effects, reference_->effects, tolerance_)) {
        const std::string name = reference_->kernel == &kernel_ ? "the same kernel" : reference_->name;
        outcome.flaw = {Fault::wrong_values, concat(*text, ", by ", name, " in ", reference_->dtype)};
      }
    }
    if (outcome.flaw && arrangement.placement != Placement::plain)
      outcome.flaw->message = concat(describe(arrangement), ", ", outcome.flaw->message);
    wanted_ = std::move(outcome.effects);
    if (reference_) prefer(reference_->effects, *wanted_);
    return outcome.flaw;
  }

  static void prefer(const Effects& better, Effects& effects) {
    for (const auto list : {&Effects::outputs, &Effects::inputs}) {
      for (size_t i = 0; i < (better.*list).size(); ++i) {
        if ((better.*list)[i].defined()) (effects.*list).at(i) = (better.*list)[i];
      }
    }
  }

  std::optional<Flaw> check_layout(GuardedCall& call, const Arrangement& arrangement, const Effects& wanted) const {
    const Outcome outcome = call.run_once();
    const auto text = outcome.flaw ? outcome.flaw->message : difference(outcome.effects, wanted, tolerance_);
    if (!text) return {};
    return Flaw{Fault::wrong_layout, concat(describe(arrangement), ", ", *text)};
  }

  // Expanding changes the values, perhaps into ties or others that the op leaves open, so the kernel is held to itself.
  std::optional<Flaw> check_expanded(const Arrangement& arrangement) {
    TensorList values = sample_.inputs;
    values[arrangement.input] = repeated(values[arrangement.input]);
    std::optional<GuardedCall> expanded = guarded(arrangement, values), plain = guarded({}, values);
    if (!expanded || !plain) return {};
    Outcome wanted;
    try {
      wanted = plain->run_once();
    } catch (const Error&) {
      return {};  // the op refuses such values
    }
    ++tally_.cases;
    return wanted.flaw ? wanted.flaw : check_layout(*expanded, arrangement, wanted.effects);
  }

  // On allocations of the exact size, a sanitizer sees stray reads whose values go unused.
  std::optional<Flaw> check_dispatched() const {
    for (const Arrangement arrangement : {Arrangement{}, Arrangement{Placement::strided}}) {
      if (!accepted(arrangement)) continue;
      const Effects effects = run_forced(op_, kernel_, placed(sample_.inputs, arrangement, device_), sample_.attrs);
      if (const auto text = difference(effects, *wanted_, tolerance_)) {
        return Flaw{arrangement.placement == Placement::plain ? Fault::not_repeatable : Fault::wrong_layout,
                    concat("called again ", describe(arrangement), ", ", *text)};
      }
    }
    return {};
  }

  // The trace and the capture see other values than the replay that counts, so whatever they freeze shows.
  std::optional<Flaw> check_replay() {
    const std::optional<Call> call = accepted({});
    if (!call) return {};
    TensorList decoys = sample_.inputs;
    for (Tensor& decoy : decoys) {
      if (decoy.defined() && is_floating(decoy.dtype())) decoy = decoy * 0.5;
    }
    try {
      run_forced(op_, kernel_, placed(decoys, {}, device_), sample_.attrs);
    } catch (const Error&) {
      decoys = sample_.inputs;  // the op refuses such values
    }
    const TensorList inputs = placed(decoys, {}, device_);
    auto step = compile([&] {
      const ForceKernel force(op_.name(), kernel_.name);
      return op_.call(inputs, sample_.attrs);
    });
    step();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].defined()) inputs[i].copy_(sample_.inputs[i]);
    }
    const TensorList outputs = step();
    ++tally_.replays;
    const auto text = difference(effects_of(*call, outputs, inputs), *wanted_, tolerance_);
    if (!text) return {};
    return Flaw{Fault::wrong_replay,
                concat("replayed on new values, ", *text,
                       "\na kernel must queue all its work on `call.stream()`, and keep no values on the host")};
  }

  Checker& checker_;
  Site site_;
  const Op& op_;
  const Kernel& kernel_;
  Device device_;
  const Sample& sample_;
  const std::optional<Reference>& reference_;
  CheckOpReport::CheckedKernel& tally_;
  Tolerance tolerance_;
  std::optional<Effects> wanted_;  // the reference's, and where that is silent those of the first run
};

/// All the selected kernels of one device.
class DeviceCheck {
 public:
  DeviceCheck(Checker& checker, Device device) : checker_(checker), device_(device) {
    for (const Kernel& kernel : checker.op.kernels()) {
      if (checker.selects(kernel, device)) kernels_.push_back({&kernel, {kernel.name, device}});
    }
  }

  void check(Trial& trial) {
    trial.dtypes.clear();
    for (Progress& progress : kernels_) progress.ran_trial = false;
    std::map<DType, Flaw> refusals;
    const std::vector<DType> dtypes = dtypes_to_try(checker_.options, trial.sample);
    for (const DType dtype : dtypes) {
      const Sample sample = in_dtype(trial.sample, dtype);
      std::optional<Call> call;
      try {
        call = CallAccess::infer(checker_.op, stand_ins(sample.inputs, {}, device_), sample.attrs);
      } catch (const std::exception& error) {
        refusals.emplace(dtype, Checker::flaw_from(error, Fault::faulty_record));
        continue;
      }
      if (check_call(trial, dtype, sample, *call)) trial.dtypes.push_back(dtype);
      if (trial.is_derived) break;
    }
    std::ranges::sort(trial.dtypes);
    if (trial.is_derived) return;
    if (refusals.size() < dtypes.size()) return refused_.merge(refusals);
    Flaw flaw = refusals.at(dtypes.front());
    if (flaw.fault == Fault::faulty_record) flaw.message = "inference refuses the sample: " + flaw.message;
    checker_.add({.device = device_, .dtype = dtypes.front(), .trial = &trial}, flaw);
    has_refused_sample_ = true;
  }

  void finish() {
    for (const auto& [dtype, refusal] : refused_)
      checker_.skip(What::dtype, concat(dtype, ", which inference refuses: ", refusal.message));
    for (const auto& [dtype, has_run] : has_run_in_) {
      if (!has_run) checker_.skip(What::dtype, concat(dtype, " on ", device_, ", which no checked kernel accepts"));
    }
    for (auto& [kernel, tally, references, ran_trial] : kernels_) {
      if (tally.cases == 0 && !has_refused_sample_) {
        checker_.add({kernel, device_}, {Fault::unreached_kernel,
                                         "no sample makes it run: it accepts none, or they leave nothing to write"});
      }
      for (const std::string& name : references) tally.reference += (tally.reference.empty() ? "" : " and ") + name;
      if (tally.cases > 0 && tally.verified_cases == 0) {
        checker_.skip(What::values, concat("the maths of \"", kernel->name, "\" on ", device_,
                                           ", for want of anything else to compare it with: the record could have a "
                                           "`reference`"));
      }
      std::ranges::sort(tally.dtypes);
      checker_.report.kernels.push_back(std::move(tally));
    }
  }

 private:
  struct Progress {
    const Kernel* kernel;
    CheckOpReport::CheckedKernel tally;
    std::set<std::string> references = {};
    bool ran_trial = false;
  };

  /// Tells whether the op can make this call on the device.
  bool check_call(const Trial& trial, DType dtype, const Sample& sample, const Call& call) {
    Site site{nullptr, device_, dtype, &trial};
    const bool is_view = CallAccess::is_view(call);
    if (!is_view && !has_work(call)) return true;
    std::optional<Reference> reference;
    try {
      reference = find_reference(checker_, rounded(trial.sample, dtype), dtype, device_);
    } catch (const std::exception& error) {
      if (trial.is_derived && may_refuse_values(sample)) return false;
      if (checker_.op.record().reference != nullptr)
        checker_.add({.trial = &trial}, {Fault::faulty_record, concat("the reference failed: ", error.what())});
    }
    if (is_view)
      return checker_.passes(site, Fault::kernel_threw, [&] { return check_view(sample, dtype, reference); });

    bool can_run = false;
    for (Progress& progress : kernels_) {
      site.kernel = progress.kernel;
      if (!KernelCase(checker_, site, sample, reference, progress.tally).check(!progress.ran_trial)) continue;
      progress.ran_trial = true;
      can_run = can_run || checker_.is_faulty(site.kernel, device_) || would_run(*site.kernel, call);
      std::vector<DType>& dtypes = progress.tally.dtypes;
      if (has_f64_input(trial.sample) && std::ranges::count(dtypes, dtype) == 0) dtypes.push_back(dtype);
      if (reference && reference->kernel != site.kernel) {
        progress.references.insert(concat(reference->name, " in ", reference->dtype));
      } else if (reference && reference->dtype < dtype) {
        progress.references.insert(concat("itself in ", reference->dtype));
      }
    }
    if (!trial.is_derived) has_run_in_[dtype] |= can_run;
    return can_run;
  }

  /// Whether an error on an emptied sample may be the op's right, such as for an index that no longer has a target.
  /// Otherwise it is more likely a launch of no blocks.
  bool may_refuse_values(const Sample& sample) const {
    const auto is_integer = [](const Tensor& x) { return x.defined() && !is_floating(x.dtype()); };
    return checker_.op.record().reference != nullptr || std::ranges::any_of(sample.inputs, is_integer) ||
           std::ranges::count(checker_.op.kernels(), DeviceType::cpu, &Kernel::device) > 0;
  }

  std::optional<Flaw> check_view(const Sample& sample, DType dtype, const std::optional<Reference>& reference) {
    for (const Arrangement arrangement : {Arrangement{}, Arrangement{Placement::strided}}) {
      const TensorList inputs = placed(sample.inputs, arrangement, device_);
      const std::optional<Call> call = try_infer(checker_.op, inputs, sample.attrs);
      if (!call) continue;  // a view need not exist for every layout
      ++checker_.report.view_cases;
      if (!reference) continue;
      const Effects effects = effects_of(*call, checker_.op.call(inputs, sample.attrs), inputs);
      if (const auto text = difference(effects, reference->effects, checker_.tolerance(dtype))) {
        return Flaw{arrangement.placement == Placement::plain ? Fault::wrong_values : Fault::wrong_layout,
                    concat(describe(arrangement), ", ", *text)};
      }
    }
    return {};
  }

  Checker& checker_;
  Device device_;
  std::vector<Progress> kernels_;
  std::map<DType, Flaw> refused_;
  std::map<DType, bool> has_run_in_;
  bool has_refused_sample_ = false;
};

}  // namespace

void check_kernels(Checker& checker, std::vector<Trial>& trials, Device device) {
  DeviceCheck check(checker, device);
  for (Trial& trial : trials) check.check(trial);
  check.finish();
}

}  // namespace kiln::op_check
