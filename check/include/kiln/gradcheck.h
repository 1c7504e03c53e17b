#pragma once

#include <functional>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "kiln/tensor.h"

namespace kiln {
namespace nn {
class Module;
}

/// What `gradcheck` checks: anything that takes a TensorList, or up to 8 tensors one by one, and returns a Tensor or
/// a TensorList. An `auto` argument gets a tensor. A module is held by reference, and its parameters are checked too.
class GradcheckFunction {
 public:
  GradcheckFunction() = default;

  template <class F, class = std::enable_if_t<!std::is_same_v<std::decay_t<F>, GradcheckFunction>>>
  GradcheckFunction(F&& function) {
    if constexpr (std::is_base_of_v<nn::Module, std::decay_t<F>>) {
      module_ = &function;
      call_ = [&function](const TensorList& inputs) { return spread(function, inputs); };
    } else if constexpr (std::conjunction_v<std::negation<std::is_invocable<F&, const Tensor&>>,
                                            std::is_invocable<F&, const TensorList&>>) {
      call_ = [f = std::forward<F>(function)](const TensorList& inputs) mutable { return TensorList{f(inputs)}; };
    } else {
      call_ = [f = std::forward<F>(function)](const TensorList& inputs) mutable { return spread(f, inputs); };
    }
  }

  explicit operator bool() const { return call_ != nullptr; }
  TensorList operator()(const TensorList& inputs) const { return call_(inputs); }
  /// The module that this was made from, or null.
  const nn::Module* module() const { return module_; }

 private:
  template <class F, class... Taken>
  static TensorList spread(F& function, const TensorList& inputs, const Taken&... taken) {
    if constexpr (std::is_invocable_v<F&, const Taken&...>) {
      if (inputs.size() == sizeof...(Taken)) return TensorList{function(taken...)};
    }
    if constexpr (sizeof...(Taken) < 8) {
      if (inputs.size() > sizeof...(Taken)) return spread(function, inputs, taken..., inputs[sizeof...(Taken)]);
    }
    fail_input_count(inputs.size());
  }
  [[noreturn]] static void fail_input_count(size_t count);

  std::function<TensorList(const TensorList&)> call_;
  const nn::Module* module_ = nullptr;
};

/// Options of `gradcheck` and `gradgradcheck`. A step or tolerance that is left out suits the dtype and the values.
struct GradcheckOptions {
  std::optional<double> eps = {};   ///< The step of the central differences.
  std::optional<double> atol = {};  ///< A derivative may be off by atol + rtol * |numeric|, and by rounding.
  std::optional<double> rtol = {};
  /// Check a few random projections of the Jacobian, at a cost that does not grow with its size.
  bool fast_mode = false;
  /// By how much two runs may differ. Left out: by rounding, as atomic additions make them, which the report notes.
  std::optional<double> nondet_tol = {};
  /// The same maths for f64 inputs, for a kernel that has none. The differences are then taken of this.
  GradcheckFunction reference = {};
  /// A module that the function uses. Its parameters are checked too.
  const nn::Module* module = nullptr;
  /// The coarsest dtype that the function computes in, where its inputs and outputs do not show it.
  std::optional<DType> precision = {};
  /// Picks the projections and the upstream gradients.
  uint64_t seed = 0;
  /// What the report calls the operands, in place of "input 0" and "output 0".
  std::vector<std::string> input_names = {};
  std::vector<std::string> output_names = {};
};

/// What `gradcheck` or `gradgradcheck` found.
struct GradcheckReport {
  /// What the central differences were taken of.
  enum class Method {
    f64,            ///< The function, in f64 as it was given.
    widened,        ///< The function on f64 copies. Its gradient ran in the dtype that was given.
    reference,      ///< The options' reference, in f64.
    low_precision,  ///< The function in its own dtype, with a step and tolerances that suit that.
  };

  /// What disagreed.
  enum class Fault {
    wrong_gradient,       ///< The backward rules and the differences.
    not_finite,           ///< An output or a derivative is NaN or infinite.
    not_repeatable,       ///< Two runs, of the function or of its gradient.
    upstream_layout,      ///< The gradients for the same upstream values, contiguous and not.
    reference_differs,    ///< The outputs of the function and of its reference.
    backward_threw,       ///< A backward rule threw, was missing, or gave a misshapen gradient.
    modified_input,       ///< An input that requires a gradient, an output or an upstream gradient was overwritten.
    reads_uninitialized,  ///< A result depends on what a buffer held that was never cleared.
  };

  /// The pattern of a wrong gradient, where it is plain.
  enum class Diagnosis { none, constant_factor, sign_flipped, transposed, zero, upstream_ignored, overwritten };

  /// One derivative: of an output's element, by an input's. What does not apply is -1 or empty.
  struct Entry {
    /// Counts the inputs, then the module's parameters, then the upstream gradients of `gradgradcheck`.
    int input = -1;
    std::string input_name = {};  ///< Such as "input 0" or "head.weight".
    Shape input_index = {};
    /// For `gradgradcheck` the outputs are the gradients, numbered as the inputs.
    int output = -1;
    std::string output_name = {};
    /// Left out where the fault shows only for a whole upstream gradient. The values are then for that.
    std::optional<Shape> output_index = {};
    double analytic = 0;  ///< From the backward rules; for other faults, the value at fault.
    double numeric = 0;   ///< From the differences; for other faults, what that was compared with.
  };

  /// The worst entry of one fault, between one input and one output.
  struct Mismatch : Entry {
    Fault fault = Fault::wrong_gradient;
    Diagnosis diagnosis = Diagnosis::none;
    double factor = 1;          ///< analytic / numeric, for `constant_factor` and `sign_flipped`.
    int64_t wrong_entries = 0;  ///< How many were found; fast mode does not look for all.
    std::string message = {};   ///< All of this in words.
  };

  /// A place where the function has no derivative. It is neither checked nor blamed on the rule.
  struct Kink : Entry {
    double left = 0;  ///< The slopes on either side.
    double right = 0;
  };

  /// An op on the function's tape that fails a check of its own.
  struct Culprit {
    std::string op = {};
    std::string module = {};  ///< The dotted name of the module that called it, such as "blocks.1.mlp", or empty.
    std::string message = {};
  };

  std::vector<Mismatch> mismatches = {};
  std::vector<Kink> kinks = {};  ///< The first few.
  int64_t kink_count = 0;
  /// Entries of the Jacobian that were compared, or covered by a projection.
  int64_t checked_entries = 0;
  /// Entries that were skipped, because rounding drowns their differences at every step.
  int64_t unresolved_entries = 0;

  int order = 1;  ///< 2 for `gradgradcheck`.
  bool fast_mode = false;
  Method method = Method::f64;
  DType dtype = DType::f64;  ///< The coarsest that the gradient ran in.
  double eps = 0;            ///< The largest first step of any input.
  double atol = 0;           ///< The largest of any input and output.
  double rtol = 0;
  std::vector<std::string> notes = {};  ///< Such as why this method was taken, or why there was nothing to check.
  std::vector<Culprit> culprits = {};   ///< What is to blame for the mismatches, in the order of the forward pass.

  /// Whether something was checked, and all of it agreed.
  bool ok() const { return mismatches.empty() && checked_entries > 0; }
  explicit operator bool() const { return ok(); }
  /// The report as `<<` prints it.
  std::string text() const;

  /// Makes GoogleTest's `EXPECT_TRUE(gradcheck(...))` print the report when it fails.
  template <class AssertionResult, class = decltype(std::declval<AssertionResult>().failure_message())>
  operator AssertionResult() const {
    return AssertionResult(ok()) << text();
  }
};

/// The enumerator's name, such as "sign_flipped".
std::string_view to_string(GradcheckReport::Method method);
std::string_view to_string(GradcheckReport::Fault fault);
std::string_view to_string(GradcheckReport::Diagnosis diagnosis);
std::ostream& operator<<(std::ostream& out, GradcheckReport::Method method);
std::ostream& operator<<(std::ostream& out, GradcheckReport::Fault fault);
std::ostream& operator<<(std::ostream& out, GradcheckReport::Diagnosis diagnosis);
/// Prints the verdict, each mismatch, and how the check was made.
std::ostream& operator<<(std::ostream& out, const GradcheckReport& report);

/// Compares the derivatives that the backward rules give with central differences, for the inputs and parameters that
/// require a gradient, on any device. Every evaluation gets the same random draws. Inputs, parameters, buffers, their
/// `grad` and the random sequence are left as found. An exception from the function itself is passed on.
GradcheckReport gradcheck(const GradcheckFunction& function, const TensorList& inputs,
                          const GradcheckOptions& options = {});

/// The same for second derivatives: those of the gradient, by the inputs and by random upstream gradients.
GradcheckReport gradgradcheck(const GradcheckFunction& function, const TensorList& inputs,
                              const GradcheckOptions& options = {});

/// The same for one input.
template <class T, class = std::enable_if_t<std::is_same_v<T, Tensor>>>  // a template, so that {x} means a list
GradcheckReport gradcheck(const GradcheckFunction& function, const T& input, const GradcheckOptions& options = {}) {
  return gradcheck(function, TensorList{input}, options);
}
template <class T, class = std::enable_if_t<std::is_same_v<T, Tensor>>>
GradcheckReport gradgradcheck(const GradcheckFunction& function, const T& input, const GradcheckOptions& options = {}) {
  return gradgradcheck(function, TensorList{input}, options);
}

}  // namespace kiln
