#include <algorithm>
#include <utility>

#include "checker.h"
#include "kiln/ceilings.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/stopwatch.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::checking {
namespace {

/// The dtype of the first floating input.
DType dtype_in(const Sample& sample) {
  const auto found = std::ranges::find_if(sample.inputs, holds_floats);
  return found != sample.inputs.end() ? found->dtype() : DType::f64;
}

/// One timed sample on one device.
class TimedCase {
 public:
  TimedCase(Checker& checker, const Sample& sample, int index, Device device)
      : checker_(checker), sample_(sample), index_(index), device_(device), dtype_(dtype_in(sample)) {}

  void time(const Kernel& kernel) {
    const std::string name = concat("the time of \"", kernel.name, "\" on ", device_);
    if (checker_.is_faulty(kernel, device_)) return checker_.skip(What::timing, name + ", until it is right");
    const Site site{kernel.name, device_, dtype_, -1,
                    describe_sample(sample_.inputs, concat("of timed sample ", index_))};
    checker_.survives(site, Fault::kernel_threw, [&] {
      if (!would_run(kernel, detail::CallAccess::infer(checker_.op, copies(), sample_.attrs)))
        return checker_.skip(What::timing, concat(name, " for ", describe(sample_.inputs), ", which it does not take"));
      if (!is_right(kernel, site)) return;
      const Cost cost = checker_.op.cost(copies(), sample_.attrs);
      const double floor = std::max(cost.bytes / memory_bandwidth(device_), cost.operations / peak_flops(device_));
      const double seconds = timing::seconds_per_call(
          checker_.op, kernel, [&] { return copies(); }, sample_.attrs);
      checker_.report.timings.push_back(
          {kernel.name, device_, index_, describe(sample_.inputs), 1e6 * seconds, 1e6 * floor});
    });
  }

 private:
  /// Made by ops, so that an op may write into them.
  TensorList copies() const {
    return mapped(sample_.inputs, [&](const Tensor& x) { return empty_like(x).copy_(x).to(device_); });
  }

  // Small samples fit in one block or one tile, so some faults show only here, and a wrong result has no time.
  bool is_right(const Kernel& kernel, const Site& site) {
    const auto on_cpu = [&](DType floating) {
      const auto moved = [&](const Tensor& x) {
        return x.to(Device::cpu()).to(x.dtype() == dtype_ ? floating : x.dtype());
      };
      return Sample{mapped(sample_.inputs, moved), sample_.attrs};
    };
    if (!std::exchange(has_looked_, true)) reference_ = find_reference(checker_, on_cpu(DType::f64), dtype_, device_);
    TrialCheck check(checker_, site, checker_.trial_of(on_cpu(dtype_), device_, &kernel),
                     checker_.standards(dtype_, true));
    if (reference_) check.check_values(*reference_);
    return check.is_sound();
  }

  Checker& checker_;
  const Sample& sample_;
  int index_;
  Device device_;
  DType dtype_;
  std::optional<OpReference> reference_;
  bool has_looked_ = false;
};

}  // namespace

void time_kernels(Checker& checker, const std::vector<Sample>& samples, Device device) {
  for (int i = 0; i < std::ssize(samples); ++i) {
    TimedCase timed(checker, samples[i], i, device);
    for (const Kernel& kernel : checker.op.kernels()) {
      if (checker.selects(kernel, device)) timed.time(kernel);
    }
  }
}

}  // namespace kiln::checking
