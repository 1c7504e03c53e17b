#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kiln/kernel/op.h"
#include "src/trials/harder.h"
#include "src/trials/trial_check.h"

/// How `check_op` makes trials of an op's record.
namespace kiln::checking {

/// A sample, on the CPU and with its floating inputs in f64.
struct OpSample {
  Sample sample;
  int index;                         // of the sample that it is, or is derived from
  const Derived* derived = nullptr;  // if it is, and then the op is free to refuse it
};

bool has_f64_input(const Sample& sample);
/// The sample with its f64 inputs converted; and with them rounded to `dtype`, but still in f64.
Sample in_dtype(const Sample& sample, DType dtype);
Sample rounded(const Sample& sample, DType dtype);

/// The inferred call, unless inference refuses these inputs.
std::optional<Call> try_infer(const Op& op, const TensorList& inputs, const Attrs& attrs);
/// Whether the dispatcher would launch a kernel for this call.
bool has_work(const Call& call);
/// Whether this kernel would be launched, if it were forced.
bool would_run(const Kernel& kernel, const Call& call);

/// One run of `check_op`.
struct Checker : Findings {
  const Op& op;
  const CheckOpOptions& options;

  bool selects(const Kernel& kernel, Device device) const;
  /// Whether running this kernel on unguarded memory could do harm or mislead.
  bool is_faulty(const Kernel& kernel, Device device) const;
  Site site_of(const OpSample& sample, DType dtype, Device device, const Kernel* kernel = nullptr) const;
  Standards standards(DType dtype, bool is_adaptive) const {
    return {{dtype, options.tolerance_scale, is_adaptive}, true};
  }

  /// The op's call on this sample; with `kernel`, by that one. It throws if inference does.
  Trial trial_of(const Sample& sample, Device device, const Kernel* kernel = nullptr) const;
  /// Runs `body`, and adds what it throws as `if_thrown`. True if it threw nothing.
  bool survives(const Site& site, Fault if_thrown, const std::function<void()>& body);
  static Flaw flaw_from(const std::string& error, Fault fault);
};

/// What a kernel's results are held to.
struct OpReference : Reference {
  const Kernel* kernel = nullptr;  // that computed them, if one of the op's own did
};

/// The record's reference, else the results of the most trusted kernel that takes the sample, in the widest dtype.
/// `sample` is in f64, rounded to `dtype`. It throws if the record's reference does, or if every kernel that took the
/// sample did.
std::optional<OpReference> find_reference(const Checker& checker, const Sample& sample, DType dtype, Device device);

// The stages, for one device.

void check_samples(Checker& checker, const std::vector<OpSample>& samples, Device device);
/// `dtypes` are those in which the sample runs, widest first.
void check_gradients(Checker& checker, const OpSample& sample, const std::vector<DType>& dtypes, Device device);
void time_kernels(Checker& checker, const std::vector<Sample>& samples, Device device);

/// Adds a finding where an elementwise op's backward rule is not the derivative of its functor, on the CPU. It does
/// nothing for any other op, or for a functor that cannot be differentiated.
void check_against_derived(Checker& checker, const OpSample& sample);

/// Checks one kernel on one sample, and gives the number of elements that it wrote, or nothing if it did not run.
/// `is_thorough` adds the checks that need not be repeated in every dtype.
std::optional<int64_t> check_kernel(Checker& checker, const OpSample& sample, DType dtype, const Kernel& kernel,
                                    const std::optional<OpReference>& reference, bool is_thorough,
                                    CheckOpReport::CheckedKernel& tally);

}  // namespace kiln::checking
