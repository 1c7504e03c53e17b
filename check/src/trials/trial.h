#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "effects.h"
#include "kiln/gradcheck.h"
#include "sandbox.h"

/// What `check_function` and `check_op` have in common. Both make trials, and hand each to a `TrialCheck`.
namespace kiln::checking {

/// A function, and the inputs to call it on.
struct Trial {
  struct Input {
    Tensor values;  // on the CPU; it may be undefined
    Device device;
    std::string name;
    bool is_tracked = false;
    bool is_writable = false;
  };

  GradcheckFunction function;
  std::vector<Input> inputs;
  std::vector<std::string> output_names = {};
  const nn::Module* module = nullptr;
  /// Of the module's floating tensors, if not their own.
  std::optional<DType> module_dtype = {};
  bool has_backward = false;
  /// The outputs that get an upstream gradient. Empty: all that are tracked.
  std::vector<size_t> fed = {};
  uint64_t seed = 0;

  TensorList values() const;
  Trial with(const TensorList& values) const;
  /// With every floating input in this dtype.
  Trial in(DType dtype) const;
};

/// How one run lays out its operands, and what it does to them.
struct Setup {
  Arrangement arrangement = {};
  Placement upstream = Placement::plain;
  bool has_constant_upstream = false;  // as one that is expanded must
  Poison poison = {};
  /// Each floating element of the inputs and the upstream gradients is moved by up to this share, as `nudge_seed`
  /// picks.
  double nudge = 0;
  uint64_t nudge_seed = 0;
};

/// What one run left behind.
struct Outcome {
  Effects effects = {};
  std::vector<Flaw> flaws = {};
  std::vector<size_t> fed = {};
  std::vector<BufferLabel> buffers = {};
  /// Set by `examine` where two runs differ only by rounding.
  std::optional<Flaw> noise = {};
};

/// Runs a trial in a sandbox, forward and backward. It gives back the random draws, and passes on what the forward
/// pass throws.
Outcome run(const Trial& trial, const Setup& setup = {});

/// Runs it with and without poison and, if the results differ, finds out why. The results are those without poison;
/// elements that a flaw has spoiled have infinite slack.
Outcome examine(const Trial& trial);

/// Whether an f64 input's gradient in `centre` agrees with one central difference, in which all its elements move. That
/// is sharp enough to show one wrong element among thousands. A kink or rounding can make it false too.
bool is_right_along_a_line(const Trial& trial, const Outcome& centre, size_t input);

/// The upstream gradient that every run gives to this output, whatever its dtype, on the CPU.
Tensor upstream_for(const Trial& trial, size_t output, const Shape& shape, DType dtype);

}  // namespace kiln::checking
