#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "kiln/check_op.h"
#include "kiln/gradcheck.h"

namespace kiln {

/// Options of `check_function`.
struct CheckFunctionOptions {
  /// The same maths, for f64 inputs. It may leave trailing outputs out, or any undefined.
  GradcheckFunction reference = {};
  /// What the report calls the operands, in place of "input 0" and "output 0".
  std::vector<std::string> input_names = {};
  std::vector<std::string> output_names = {};
  /// The inputs that the function is meant to write, such as running statistics.
  std::vector<int> mutates_args = {};
  /// A module that the function uses. Its parameters' gradients are checked too, and it is left as found.
  const nn::Module* module = nullptr;
  /// Whether to derive samples with tails, sizes of 1, long rows and, for a `reference`, extreme values.
  bool harder_samples = true;
  /// Sizes that derived samples must keep, because the function needs them and does not throw on others.
  std::vector<int64_t> fixed_sizes = {};
  /// Whether to stretch the inputs to more than 2³¹ elements, which takes tens of gigabytes.
  bool huge_sample = false;
  /// The highest derivative to check: 0, 1 or 2.
  int gradient_order = 1;
  /// Multiplies the tolerances, for a kernel that trades accuracy for speed.
  double tolerance_scale = 1;
  /// Whether two runs must give the same bits. If not, rounding noise, as from atomic additions, is only noted.
  bool deterministic = false;
  /// Whether it draws random numbers outside kiln, which may then differ with the inputs' layout and dtype.
  bool has_foreign_draws = false;
  /// Picks the derived samples and the upstream gradients.
  uint64_t seed = 0;
};

/// What `check_function` found. It has no kernels or timings.
using CheckFunctionReport = CheckOpReport;

/// Checks any function as `check_op` checks an op: in poisoned and guarded memory, twice, on strided, offset and
/// expanded operands, on harder samples, against the reference or else itself in f64, and with the gradients of the
/// inputs that require one. It fails where the check could not have, as for empty or constant outputs. The inputs and
/// the random sequence are left as found. What the function throws at the given inputs is passed on.
CheckFunctionReport check_function(const GradcheckFunction& function, const TensorList& inputs,
                                   const CheckFunctionOptions& options = {});

/// The same for one input.
template <class T, class = std::enable_if_t<std::is_same_v<T, Tensor>>>  // a template, so that {x} means a list
CheckFunctionReport check_function(const GradcheckFunction& function, const T& input,
                                   const CheckFunctionOptions& options = {}) {
  return check_function(function, TensorList{input}, options);
}

}  // namespace kiln
