#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kiln/random.h"
#include "recording.h"

namespace kiln::detail {

/// Which parts of a binding a plan takes afresh at each call. It has the address of any other input built in, and the
/// value of any other number.
struct Variables {
  std::vector<bool> inputs, numbers;

  static Variables none(const Binding& binding) {
    return {std::vector<bool>(binding.inputs.size()), std::vector<bool>(binding.numbers.size())};
  }
};

/// A 16-bit copy of a weight, which the calls expect to find at the start, and leave up to date. Both tensors cover
/// their storages, and lie alike.
struct WeightCopy {
  Tensor weight, copy;
};

/// A step as a list of calls whose kernels are chosen. It keeps none of the caller's tensors alive.
struct Program {
  /// The program's copy of an input that is a variable: its bytes, or only its elements where those have `gaps`.
  struct Load {
    size_t input;
    Tensor tensor;
    bool is_written;
    std::shared_ptr<const Layout> gaps;
  };
  struct Output {
    Tensor bytes;
    bool is_lent;
  };
  struct Number {
    size_t index;
    DType dtype;
  };

  std::vector<Call> calls;
  std::vector<Origin> origins;  // one for each call

  /// For each input: a storage that points at its bytes, or null if it is loaded.
  std::vector<std::shared_ptr<Storage>> in_place;
  std::vector<Load> loads;
  std::vector<Output> outputs;  // as the binding's
  /// Single i64s that a replay writes first: one for each of `numbers`, then the seed and the draw for each device.
  TensorList words;
  std::vector<Number> numbers;
  uint64_t draws = 0;

  /// Storage that only this program reaches. It has no memory yet.
  std::vector<std::shared_ptr<Storage>> temporaries;
  /// These copies are not among those, and have no memory yet.
  std::vector<WeightCopy> weight_copies;

  /// For `explain`: what the passes had to leave undone, and why.
  std::vector<std::string> notes;
  /// The ops of which the user forced a kernel, around the step or inside it.
  std::vector<const Op*> forced_ops;
  /// What the attributes of calls point to.
  std::vector<std::shared_ptr<const void>> attachments;

  uint64_t value_of_word(size_t i, const Binding& binding, RandomState random) const;
};

Program make_program(const Recording& recording, const Variables& variables);

/// Whether `seen` names this storage. Unlike `lock`, it costs no atomic operation.
inline bool names_storage(const std::weak_ptr<Storage>& seen, const std::shared_ptr<Storage>& storage) {
  return !seen.owner_before(storage) && !storage.owner_before(seen);
}

/// Sets one of a program's words, outside any graph.
void write_word(const Tensor& word, uint64_t value);

/// Whether to leave out the calls that write an input, and all that depend on those.
enum class Writes { run, skip };

/// Runs a recording with no plan, as eager code would: each tensor has memory from its first use to its last.
void run_once(const Recording& recording, Writes writes);

/// Calls `visit(tensor, is_written)` for each input, output and scratch buffer of a call.
template <class Visit>
void for_each_use(const Call& call, const Visit& visit) {
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.has_input(i)) visit(call.input(i), call.writes(i));
  }
  for (const Tensor& output : call.outputs()) visit(output, true);
  if (CallAccess::scratch(call).defined()) visit(CallAccess::scratch(call), true);
}

/// Whether `holds(tensor, is_written)` for any of those.
template <class Condition>
bool any_use(const Call& call, const Condition& holds) {
  bool found = false;
  for_each_use(call, [&](const Tensor& tensor, bool is_written) { found = found || holds(tensor, is_written); });
  return found;
}

}  // namespace kiln::detail
