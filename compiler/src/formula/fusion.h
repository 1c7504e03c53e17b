#pragma once

#include <memory>
#include <string>
#include <vector>

#include "formula.h"
#include "kiln/detail/runtime_compile.h"

namespace kiln::detail {

/// The CUDA kernel "fused" for some formulas. Its one argument is an array of words, so that its source depends on
/// dtypes, functors, strides and inner sizes, but not on numbers, addresses or the number of rows.
struct FusedKernel {
  static constexpr size_t most_words = 4096 / sizeof(uint64_t);

  rtc::Source source;
  unsigned blocks = 0;
  std::vector<uint64_t> words;
  std::vector<size_t> address_words;  // for each input of the call, the word that takes its address
};

FusedKernel generate_kernel(const FormulaList& formulas);

/// The most words that a formula takes.
size_t count_words(const Formula& formula);

struct Host;

/// One launch of formulas.
struct Fusion {
  FormulaList formulas;
  std::shared_ptr<Host> host = {};  // the hand-written kernel, if the one formula is its epilogue
  FusedKernel kernel = {};          // these two are set by `KernelLoader::load`
  rtc::Function function = {};
};

/// Calls the op "fused". Its inputs are, formula by formula, a view of the array of each load, the base of each
/// dropout, and then a view of each store's array. The fusion must outlive the call, and on a GPU be loaded before that
/// is launched.
void call_fused(const Fusion& fusion);
TensorList inputs_of(const Fusion& fusion);

/// The fusion of such a call, or of one with a host; null for a call of any other op.
const Fusion* fusion_of(const Call& call);

/// Its attributes, and its kernel for the CPU.
struct FusedAttrs {
  const Fusion* fusion;
};
void run_fused_on_cpu(const Call& call);

/// Makes an op for fusions or for regions, which lives as long as the process. It is not registered: those fix their
/// tensors' dtypes and strides, so there are no samples for checks to vary.
const Op& generated_op(OpRecord record, const char* cpu_kernel, void (*run_on_cpu)(const Call&));
/// Its kernel for a GPU, which exists only in a build with CUDA.
void run_generated(const Call& call);

/// A fusion that has no kernel.
struct FusionFailure {
  const Fusion* fusion;
  std::string reason;
};

/// Gives fusions their kernels. Each reason is empty where nothing fails.
class KernelLoader {
 public:
  virtual ~KernelLoader() = default;

  /// Why nothing can be fused on this device.
  virtual std::string why_unavailable(Device device) const;
  /// Compiles, side by side, the kernels of those that are for a GPU, and loads them.
  virtual std::vector<FusionFailure> load(const std::vector<std::shared_ptr<Fusion>>& fusions) const;
  /// Why NVRTC cannot compile this op's functor, as when that uses a name from its own file.
  static std::string why_functor_fails(const Op& op);
};

}  // namespace kiln::detail
