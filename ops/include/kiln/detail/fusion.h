#pragma once

#include <memory>
#include <vector>

#include "kiln/detail/formula.h"
#include "kiln/detail/runtime_compile.h"

namespace kiln::detail {

/// The CUDA kernel "fused" for some formulas. Its one argument is an array of words, so that its source depends on
/// dtypes, functors and inner strides, but not on numbers, addresses or the outermost size.
struct FusedKernel {
  static constexpr unsigned threads = 256;

  rtc::Source source;
  unsigned blocks = 0;
  std::vector<uint64_t> words;
  std::vector<size_t> address_words;  // for each input of the call, the word that takes its address
};

FusedKernel generate_kernel(const std::vector<Formula>& formulas);

/// Formulas that run in one launch. None may touch what another writes.
struct Fusion {
  /// As many casts as the 4 KB of a kernel's arguments can describe.
  static constexpr size_t most_formulas = 120;

  std::vector<Formula> formulas;
  FusedKernel kernel = {};  // these two are set by `load_fusions`
  rtc::Function function = {};
};

/// Calls the op "fused". Its inputs are, formula by formula, the tensor of each load and dropout and then that of each
/// store and of the fold. The fusion must outlive the call, and on a GPU be loaded before that is launched.
void call_fused(const Fusion& fusion);

/// Compiles, side by side, the kernels of those that are for a GPU, and loads them. Returns those that fail.
std::vector<const Fusion*> load_fusions(const std::vector<std::shared_ptr<Fusion>>& fusions);

/// Whether NVRTC can compile this op's functor, which it cannot if that uses a name from its own file.
bool functor_compiles(const Op& op);

}  // namespace kiln::detail
