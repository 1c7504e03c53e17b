#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "effects.h"

/// Samples that are derived from a given one, to reach the cases that kernels get wrong.
namespace kiln::checking {

struct Derived {
  enum class Kind { resized, emptied, masked, infinite, not_a_number, large };

  TensorList inputs;
  Kind kind;
  std::string how;   // such as "with size 7 made 1"
  int64_t size = 0;  // that was changed

  /// Whether it holds values for which only a reference can say what is right.
  bool is_extreme() const { return kind > Kind::emptied; }
  /// Whether its gradient means anything.
  bool has_gradient() const { return kind != Kind::infinite && kind != Kind::not_a_number; }
};

struct Derivation {
  bool resizes = true;
  bool has_reference = false;
  /// Only for an op. Another library's empty tensor has no address, so reading it would end the process.
  bool empties = false;
  std::vector<int64_t> fixed_sizes = {};
  std::vector<std::string> input_names = {};
  uint64_t seed = 0;
};

/// Checks a sample, and gives the number of its results' elements, or nothing if it was refused.
using TrySample = std::function<std::optional<int64_t>(const Derived&)>;

/// Tries each sample that can be derived from `inputs`, which are on the CPU and gave `result_elements`.
void derive_samples(const TensorList& inputs, int64_t result_elements, const Derivation& derivation,
                    const TrySample& try_sample);

/// Other values of the same kind for the floating inputs: each has its own, smaller and in another order.
TensorList with_other_values(const TensorList& inputs, uint64_t seed);

/// Sets the slack of a reference's results for an extreme sample to what can fairly be asked of a kernel.
void relax_for(Derived::Kind kind, Effects& wanted, const Effects& actual);

}  // namespace kiln::checking
