// Takes each sample, and those derived from it, through every dtype and kernel of one device.
#include <algorithm>
#include <map>
#include <set>

#include "checker.h"
#include "kiln/detail/dispatch.h"
#include "kiln/kernel/require.h"

namespace kiln::checking {
namespace {

using detail::CallAccess;

/// f32 first, since it gets the checks that run in one dtype only.
std::vector<DType> dtypes_to_try(const CheckOpOptions& options, const Sample& sample) {
  if (!has_f64_input(sample)) return {DType::f64};
  std::vector<DType> dtypes = {DType::f32, DType::f64, DType::f16, DType::bf16};
  if (!options.dtypes.empty())
    std::erase_if(dtypes, [&](DType dtype) { return std::ranges::count(options.dtypes, dtype) == 0; });
  return dtypes;
}

class DeviceCheck {
 public:
  DeviceCheck(Checker& checker, Device device) : checker_(checker), op_(checker.op), device_(device) {
    for (const Kernel& kernel : op_.kernels()) {
      if (checker.selects(kernel, device)) kernels_.push_back({&kernel, {kernel.name, device}});
    }
  }

  void check(const OpSample& given) {
    for (Progress& progress : kernels_) progress.ran_sample = false;
    std::map<DType, Flaw> refusals;
    const std::vector<DType> tried = dtypes_to_try(checker_.options, given.sample);
    std::vector<DType> dtypes;
    int64_t elements = 0;
    for (const DType dtype : tried) {
      std::optional<Call> call;
      const auto infer = [&] {
        call = CallAccess::infer(op_, stand_ins(in_dtype(given.sample, dtype).inputs, {}, device_), given.sample.attrs);
      };
      if (const auto error = checker_.error_from({}, infer)) {
        refusals.emplace(dtype, Checker::flaw_from(*error, Fault::faulty_record));
      } else if (const auto written = check_call(given, dtype, *call)) {
        dtypes.push_back(dtype);
        elements = *written;
      }
    }
    if (refusals.size() == tried.size()) return add_refusal(given, tried.front(), refusals.at(tried.front()));
    refused_.merge(refusals);
    if (dtypes.empty()) return;
    const DType first = dtypes.front();
    std::ranges::sort(dtypes);
    check_gradients(checker_, given, dtypes, device_);
    check_derived(given, elements, first, dtypes);
    if (checker_.options.huge_sample && given.index == 0) check_huge_sample(given, dtypes.back());
  }

  void finish() {
    for (const auto& [dtype, refusal] : refused_)
      checker_.skip(What::dtype, concat(dtype, ", which inference refuses: ", refusal.message));
    for (const auto& [dtype, has_run] : has_run_in_) {
      if (!has_run) checker_.skip(What::dtype, concat(dtype, " on ", device_, ", which no checked kernel accepts"));
    }
    for (auto& [kernel, tally, references, ran_sample, is_reached] : kernels_) {
      if (!is_reached && !has_refused_sample_ && !checker_.is_faulty(*kernel, device_)) {
        checker_.add(
            {kernel->name, device_},
            {Fault::unreached_kernel, "no sample makes it run: it accepts none, or they leave nothing to write"});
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
    checker_.report.empty_samples = std::max(checker_.report.empty_samples, empty_samples_);
    checker_.report.harder_samples = std::max(checker_.report.harder_samples, harder_samples_);
  }

 private:
  struct Progress {
    const Kernel* kernel;
    CheckOpReport::CheckedKernel tally;
    std::set<std::string> references = {};
    bool ran_sample = false;
    bool is_reached = false;  // by a sample that was given, since only those get every check
  };

  void add_refusal(const OpSample& given, DType dtype, Flaw flaw) {
    if (flaw.fault == Fault::faulty_record) flaw.message = "inference refuses the sample: " + flaw.message;
    checker_.add(checker_.site_of(given, dtype, device_), flaw);
    has_refused_sample_ = true;
  }

  /// A derived sample runs in the `first` dtype. One of another size runs in the narrowest too, for its long sums.
  void check_derived(const OpSample& given, int64_t elements, DType first, const std::vector<DType>& dtypes) {
    const bool is_harder = checker_.options.harder_samples && !op_.record().has_fixed_samples;
    const Derivation derivation{.resizes = is_harder,
                                .has_reference = is_harder && op_.record().reference != nullptr,
                                .empties = true,
                                .input_names = op_.record().input_names,
                                .seed = checker_.options.seed};
    derive_samples(given.sample.inputs, elements, derivation, [&](const Derived& derived) {
      const OpSample sample{{derived.inputs, given.sample.attrs}, given.index, &derived};
      const auto check_in = [&](DType dtype) {
        const auto call =
            try_infer(op_, stand_ins(in_dtype(sample.sample, dtype).inputs, {}, device_), sample.sample.attrs);
        return call ? check_call(sample, dtype, *call) : std::nullopt;
      };
      const std::optional<int64_t> written = check_in(first);
      if (!written) return written;
      ++(derived.kind == Derived::Kind::emptied ? empty_samples_ : harder_samples_);
      if (derived.kind == Derived::Kind::resized && dtypes.back() != first) check_in(dtypes.back());
      if (!derived.is_extreme()) check_gradients(checker_, sample, {dtypes.front()}, device_);
      return written;
    });
  }

  void check_huge_sample(const OpSample& given, DType dtype) {
    const int before = checker_.report.harder_samples;
    for (const Progress& progress : kernels_) {
      check_huge(checker_, checker_.site_of(given, dtype, device_, progress.kernel),
                 checker_.trial_of(in_dtype(given.sample, dtype), device_, progress.kernel),
                 checker_.standards(dtype, true).tolerance, {});
    }
    harder_samples_ += static_cast<int>(std::exchange(checker_.report.harder_samples, before) > before);
  }

  /// Gives the number of elements that the call writes, or nothing if the op cannot make it on the device.
  std::optional<int64_t> check_call(const OpSample& sample, DType dtype, const Call& call) {
    const bool is_view = CallAccess::is_view(call);
    if (!is_view && !has_work(call)) return 0;
    const Site site = checker_.site_of(sample, dtype, device_);
    std::optional<OpReference> reference;
    const auto find = [&] { reference = find_reference(checker_, rounded(sample.sample, dtype), dtype, device_); };
    if (const auto error = checker_.error_from(site, find)) {
      if (sample.derived != nullptr && may_refuse_values(sample.sample)) return {};
      if (op_.record().reference != nullptr)
        checker_.add({.sample = site.sample, .inputs = site.inputs},
                     {Fault::faulty_record, "the reference failed: " + *error});
    }
    std::optional<int64_t> written;
    if (is_view) {
      checker_.survives(site, Fault::kernel_threw, [&] { written = check_view(sample, dtype, site, reference); });
      return written;
    }
    for (Progress& progress : kernels_) {
      const auto own =
          check_kernel(checker_, sample, dtype, *progress.kernel, reference, !progress.ran_sample, progress.tally);
      if (!own) continue;
      written = own;
      progress.ran_sample = true;
      progress.is_reached |= sample.derived == nullptr;
      std::vector<DType>& dtypes = progress.tally.dtypes;
      if (has_f64_input(sample.sample) && std::ranges::count(dtypes, dtype) == 0) dtypes.push_back(dtype);
      if (reference && reference->kernel != progress.kernel) {
        progress.references.insert(concat(reference->name, " in ", reference->dtype));
      } else if (reference && reference->dtype < dtype) {
        progress.references.insert(concat("itself in ", reference->dtype));
      }
    }
    if (sample.derived == nullptr) has_run_in_[dtype] |= written.has_value();
    return written;
  }

  /// Whether an error on a derived sample may be the op's right, such as for an index that no longer has a target.
  /// Otherwise it is more likely a launch of no blocks, or of too many threads.
  bool may_refuse_values(const Sample& sample) const {
    const auto is_integer = [](const Tensor& x) { return x.defined() && !is_floating(x.dtype()); };
    return op_.record().reference != nullptr || std::ranges::any_of(sample.inputs, is_integer) ||
           std::ranges::count(op_.kernels(), DeviceType::cpu, &Kernel::device) > 0;
  }

  int64_t check_view(const OpSample& sample, DType dtype, const Site& site,
                     const std::optional<OpReference>& reference) {
    TrialCheck check(checker_, site, checker_.trial_of(in_dtype(sample.sample, dtype), device_),
                     checker_.standards(dtype, false));
    if (reference) check.check_values(*reference);
    // A view need not exist for every layout.
    checker_.report.view_cases += check.check_layout({Placement::strided}) ? 1 : 2;
    return output_elements(check.effects());
  }

  Checker& checker_;
  const Op& op_;
  Device device_;
  std::vector<Progress> kernels_;
  std::map<DType, Flaw> refused_;
  std::map<DType, bool> has_run_in_;
  bool has_refused_sample_ = false;
  int empty_samples_ = 0, harder_samples_ = 0;
};

}  // namespace

void check_samples(Checker& checker, const std::vector<OpSample>& samples, Device device) {
  DeviceCheck check(checker, device);
  for (const OpSample& sample : samples) check.check(sample);
  check.finish();
}

}  // namespace kiln::checking
