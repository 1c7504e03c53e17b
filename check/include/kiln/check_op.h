#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kiln/device.h"
#include "kiln/dtype.h"

namespace kiln {

class Op;
struct Sample;

/// Options of `check_op`.
struct CheckOpOptions {
  /// Left out: the CPU and the first GPU, where the op has a kernel for them.
  std::optional<Device> device = {};
  /// Check only the kernels of this name, and no gradients.
  std::string kernel = {};
  /// The floating dtypes to check. Empty: all four.
  std::vector<DType> dtypes = {};
  /// Checked in place of the record's samples.
  std::function<std::vector<Sample>()> samples = {};
  /// Large samples on which to time each kernel, in the dtypes that they have.
  std::function<std::vector<Sample>()> timed_samples = {};
  /// The highest derivative to check: 0, 1 or 2.
  int gradient_order = 2;
  /// Multiplies the tolerances, for a kernel that trades accuracy for speed.
  double tolerance_scale = 1;
  /// Seeds the random draws of the samples and of the checks.
  uint64_t seed = 0;
  /// Whether to derive samples with tails, sizes of 1, long rows and, for a `reference`, extreme values.
  bool harder_samples = true;
  /// Whether to stretch a sample to more than 2³¹ elements, which takes tens of gigabytes.
  bool huge_sample = false;
};

/// What `check_op` or `check_function` found, what it checked, and what it could not.
struct CheckOpReport {
  /// A kind of mistake.
  enum class Fault {
    wrong_values,           ///< A result is not the reference's.
    wrong_layout,           ///< It is right for plain inputs, but not for strided, expanded or offset ones.
    unwritten_output,       ///< An element of an output keeps what it held.
    reads_uninitialized,    ///< A result depends on what a buffer held that was never cleared.
    reads_outside,          ///< A result depends on memory around an operand.
    writes_outside,         ///< Memory around an operand or the scratch changed.
    modified_input,         ///< An operand changed that was not declared as written.
    tickets_left,           ///< One of `Call::tickets()` is not 0 afterwards.
    not_repeatable,         ///< The same call gave other bits.
    wrong_replay,           ///< The op fails inside `compile`, or a replay differs from the eager call.
    wrong_gradient,         ///< A first derivative is wrong, or its rule threw.
    wrong_second_gradient,  ///< A second derivative is wrong, or its rule threw.
    kernel_threw,           ///< A kernel threw on a call that it accepted.
    unreached_kernel,       ///< No sample makes this kernel run.
    faulty_record,          ///< There is no sample or kernel, inference refuses a sample, or the reference threw.
    not_finite,             ///< An output is NaN or infinite, and no reference says that it should be.
    could_not_fail,         ///< A function's outputs are empty or constant, so the check proves nothing.
  };

  /// The first case that showed one kind of fault in one operand of one kernel.
  struct Finding {
    Fault fault = Fault::wrong_values;
    std::string kernel = {};  ///< Empty for a fault of a function, of the record or of the gradient.
    std::optional<Device> device = {};
    std::optional<DType> dtype = {};
    int sample = -1;  ///< Its place in the list of samples, or -1.
    std::string message = {};
    int cases = 1;             ///< How many cases showed it.
    std::string operand = {};  ///< The name of the input or output at fault; of the input, for its gradient.
  };

  /// What one kernel went through.
  struct CheckedKernel {
    std::string name = {};
    Device device = {};
    std::vector<DType> dtypes = {};  ///< The floating dtypes that it ran in.
    int cases = 0;                   ///< Combinations of sample, dtype and layout that it ran.
    /// Those compared with the record's reference or with another kernel. With 0, its maths is not verified.
    int verified_cases = 0;
    int replays = 0;
    std::string reference = {};  ///< What it was compared with, in words.
  };

  /// Something that was not checked.
  struct Skipped {
    /// What kind of check it was.
    enum class What { device, dtype, values, gradient, second_gradient, timing, sample, layout };

    What what = What::device;
    std::string reason = {};
  };

  /// One kernel's time on one of the timed samples.
  struct Timing {
    std::string kernel = {};
    Device device = {};
    int sample = 0;
    std::string inputs = {};  ///< Their dtypes and shapes.
    double microseconds = 0;
    /// The longer of moving the record's bytes at `memory_bandwidth` and doing its operations at `peak_flops`.
    double floor_microseconds = 0;
  };

  std::string op = {};  ///< Empty for a function.
  std::vector<Finding> findings = {};
  std::vector<CheckedKernel> kernels = {};
  std::vector<Skipped> skipped = {};
  std::vector<Timing> timings = {};

  int samples = 0;
  int empty_samples = 0;                ///< Derived from the others.
  int view_cases = 0;                   ///< Calls that gave a view, and so ran no kernel.
  int64_t gradient_entries = 0;         ///< Of Jacobians, held to central differences.
  int64_t second_gradient_entries = 0;  ///< Likewise.
  int gradient_cases = 0;               ///< Gradients in other dtypes and layouts, held to the plain ones.
  int harder_samples = 0;               ///< Derived ones that ran, but for the empty.
  int cases = 0;                        ///< Combinations of sample, dtype and layout that ran.
  std::vector<std::string> notes = {};  ///< What is worth knowing and is no fault, such as rounding noise.

  /// Whether something ran, and nothing was found.
  bool ok() const;
  explicit operator bool() const { return ok(); }
  /// Whether there is a finding of this kind.
  bool has(Fault fault) const;
  /// The report as `<<` prints it.
  std::string text() const;

  /// Makes GoogleTest's `EXPECT_TRUE(check_op(...))` print the report when it fails.
  template <class AssertionResult, class = decltype(std::declval<AssertionResult>().failure_message())>
  operator AssertionResult() const {
    return AssertionResult(ok()) << text();
  }
};

/// The enumerator's name, such as "unwritten_output".
std::string_view to_string(CheckOpReport::Fault fault);
std::ostream& operator<<(std::ostream& out, CheckOpReport::Fault fault);
/// Prints the findings, what ran, and what was not checked.
std::ostream& operator<<(std::ostream& out, const CheckOpReport& report);

/// Checks an op from its record alone: each kernel and dtype against the reference, on strided, expanded, offset and
/// empty inputs, on harder samples, in poisoned and guarded memory, twice, and replayed by `compile`; and both orders
/// of its gradient. What the op does wrong is reported, and only bad options throw. TF32 is off meanwhile; that switch
/// and the random sequence are left as found.
CheckOpReport check_op(const Op& op, const CheckOpOptions& options = {});
/// The same for the op of this name.
CheckOpReport check_op(std::string_view name, const CheckOpOptions& options = {});

}  // namespace kiln
