#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "kiln/compile.h"
#include "kiln/detail/dispatch.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tensor_access.h"

namespace kiln::detail {

/// All that a plan assumes about one argument.
struct ArgumentSignature {
  bool defined = false;
  Layout layout;  // as the plan holds it: without gaps or an offset
  bool requires_grad = false;
  bool is_leaf = true;
  std::vector<uint64_t> hooks = {};  // their ids

  static ArgumentSignature of(const Tensor& argument);
  friend bool operator==(const ArgumentSignature&, const ArgumentSignature&) = default;
};

/// What a step does with one leaf's gradient.
struct GradientUse {
  Tensor leaf;        // undefined where the leaf is an argument
  int argument = -1;  // which one, then

  bool is_read = false;  // the step looked at the gradient that it found
  Tensor before;         // the plan's copy of that; undefined if there was none
  bool is_replaced = false;
  Tensor after;  // what it left instead; undefined if nothing
};

/// A 16-bit copy of a weight, which the calls expect to find at the start, and leave up to date. Both tensors cover
/// their storages, and lie alike.
struct WeightCopy {
  Tensor weight, copy;
};

/// A traced step, as a list of calls. None of its tensors is tracked by the tape.
struct Program {
  std::vector<Call> calls;
  std::vector<Origin> origins;  // one for each call
  std::vector<ArgumentSignature> signature;
  TensorList arguments;  // the plan's copies
  TensorList results;
  std::vector<GradientUse> gradients;

  /// Storage made during the trace and reachable only through this program. It has no memory yet.
  std::vector<std::shared_ptr<Storage>> temporaries;
  /// Storage made during the trace that the step's own code kept hold of.
  std::vector<std::shared_ptr<Storage>> escaped;
  /// The copies are neither of those, and have no memory yet.
  std::vector<WeightCopy> weight_copies;

  /// For `explain`: what the passes had to leave undone, and why.
  std::vector<std::string> notes;

  /// The ops of which the user forced a kernel, around the step or inside it.
  std::vector<const Op*> forced_ops;
  /// What the attributes of calls point to.
  std::vector<std::shared_ptr<const void>> attachments;

  /// The program is right only while all of these hold.
  std::vector<std::function<bool()>> guards;

  /// How many random draws a replay takes, and for each device where it finds the first.
  uint64_t draws = 0;
  TensorList random_bases;
};

/// Runs `step` on stand-ins for the arguments, with no kernel launched and no tensor or gradient changed.
Program trace(const PlanCache::Function& step, const TensorList& arguments);

/// Calls `visit(tensor, is_written)` for each input, output and scratch buffer of a call.
template <class Visit>
void for_each_use(const Call& call, const Visit& visit) {
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    if (call.has_input(i)) visit(call.input(i), call.writes(i));
  }
  for (const Tensor& output : call.outputs()) visit(output, true);
  if (CallAccess::scratch(call).defined()) visit(CallAccess::scratch(call), true);
}

}  // namespace kiln::detail
