#include "plan.h"

#include <algorithm>

#include "explain.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"
#include "kiln/ops/factory.h"

namespace kiln::detail {
namespace {

const Tensor& leaf_of(const GradientUse& use, const TensorList& arguments) {
  return use.argument >= 0 ? arguments[use.argument] : use.leaf;
}

}  // namespace

Plan::Plan(Program program, const CompileOptions& options, Arena& arena, KeptCopies& copies)
    : program_(std::move(program)),
      arena_(arena),
      copies_(copies.provide(program_.weight_copies)),
      gpu_(find_only_gpu(program_)),
      blueprint_(make_blueprint(program_, {.lanes = gpu_ && options.overlap ? max_lanes : 1})),
      boundary_(program_, blueprint_, gpu_),
      executor_(program_, blueprint_, boundary_, gpu_) {
  for (const auto& storage : program_.escaped) storage->allocate();
  arena_.take_current_streams();
  // A gradient that another plan lent, and this one captured, must move before a graph takes its address.
  arena_.recall_if([&](const Storage& loan) { return executor_.uses(loan); });
  take_memory();
}

void Plan::take_memory() {
  for (const Placement& placement : blueprint_.placements) arena_.place(placement);
  executor_.capture();
  generation_ = arena_.generation();
}

bool Plan::fits(const std::vector<ArgumentSignature>& signature, const TensorList& arguments) const {
  const auto gradient_is_as_traced = [&](const GradientUse& use) {
    return !use.is_read || use.before.defined() == (impl_of(leaf_of(use, arguments)).grad != nullptr);
  };
  return signature == program_.signature &&
         std::all_of(program_.gradients.begin(), program_.gradients.end(), gradient_is_as_traced) && guards_hold();
}

bool Plan::guards_hold() const {
  return std::all_of(program_.guards.begin(), program_.guards.end(), [](const auto& holds) { return holds(); });
}

// The plan works on copies of the arguments, so a write through one name would not show through another.
void Plan::check_aliasing(const TensorList& arguments) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].defined()) continue;
    const Storage& storage = storage_of(arguments[i]);
    const auto shares = [&](const Tensor& other) { return other.defined() && &storage_of(other) == &storage; };
    const bool is_written = executor_.writes(storage_of(program_.arguments[i]));
    const bool clashes = is_written
                             ? executor_.uses(storage) || std::count_if(arguments.begin(), arguments.end(), shares) > 1
                             : executor_.writes(storage);
    require_in("compile", !clashes, "argument ", i,
               " shares its memory with another tensor of the step, and one of them is written in place. Pass a clone");
  }
}

// The caller's tensors, in the order of `Blueprint::loaded`.
TensorList Plan::find_inputs(const TensorList& arguments) const {
  TensorList inputs;
  inputs.reserve(blueprint_.loaded.size());
  for (const Tensor& argument : arguments) {
    if (argument.defined()) inputs.push_back(argument);
  }
  for (const GradientUse& use : program_.gradients) {
    if (use.before.defined()) inputs.push_back(leaf_of(use, arguments).grad());
  }
  return inputs;
}

// The caller's tensors, in the order of `Blueprint::stored`.
TensorList Plan::find_outputs(const TensorList& inputs, const TensorList& results) const {
  TensorList outputs;
  outputs.reserve(blueprint_.stored.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (executor_.writes(storage_of(blueprint_.loaded[i]))) outputs.push_back(inputs[i]);
  }
  for (const Tensor& result : results) {
    if (result.defined()) outputs.push_back(result);
  }
  return outputs;
}

// A replay leaves gradients in the arena, with no copy. Those that this one replaces need not be saved from it.
void Plan::recall_gradients(const TensorList& arguments) {
  for (const GradientUse& use : program_.gradients) {
    if (use.is_replaced && !use.is_read) leaf_of(use, arguments).set_grad({});
  }
  arena_.recall();
}

void Plan::replay(const TensorList& inputs, TensorList outputs) {
  boundary_.begin(gpu_ && !is_observed());  // an observer sees the copies as ops, as it does on the CPU
  for (size_t i = 0; i < inputs.size(); ++i) boundary_.load(i, inputs[i], executor_.uses(storage_of(inputs[i])));
  if (program_.draws > 0) boundary_.load_random_state(take_draws(program_.draws));
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!executor_.uses(storage_of(outputs[i])) && boundary_.try_store(i, outputs[i])) outputs[i] = Tensor();
  }
  for (const auto& copy : copies_) copy->refresh();
  executor_.run();
  for (const auto& copy : copies_) copy->mark_fresh();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].defined()) outputs[i].copy_(blueprint_.stored[i]);
  }
}

TensorList Plan::run(const TensorList& arguments) {
  holds_arguments_ = false;
  check_aliasing(arguments);
  const TensorList inputs = find_inputs(arguments);

  const NoGrad no_grad;
  arena_.take_current_streams();
  executor_.take_current_streams();
  if (generation_ != arena_.generation()) take_memory();
  TensorList results;
  results.reserve(program_.results.size());
  for (const Tensor& result : program_.results) results.push_back(result.defined() ? empty_like(result) : Tensor());

  recall_gradients(arguments);
  replay(inputs, find_outputs(inputs, results));
  holds_arguments_ = true;
  for (const GradientUse& use : program_.gradients) {
    if (use.is_replaced) leaf_of(use, arguments).set_grad(arena_.lend(use.after));
  }
  return results;
}

CompileStats Plan::stats() const {
  size_t bytes = 0;
  for (const Placement& placement : blueprint_.placements) bytes += placement.bytes;
  for (const auto& storage : program_.escaped) bytes += storage->bytes();
  for (const WeightCopy& kept : program_.weight_copies) bytes += kept.copy.nbytes();
  return {.calls = static_cast<int>(program_.calls.size()),
          .planned_bytes = bytes,
          .is_graph = gpu_.has_value(),
          .lanes = blueprint_.schedule.lanes};
}

std::string Plan::explain(const ExplainOptions& options) {
  if (!options.measure) return describe(program_, blueprint_, stats(), {});
  require_in("explain", holds_arguments_ && generation_ == arena_.generation(),
             "the step's last call failed, so it cannot be measured. Call it again first");
  require_in("explain", guards_hold(),
             "the step cannot be measured, because a mode, a setting or a tensor that its plan depends on has changed "
             "since its last call. Call it again first");
  arena_.take_current_streams();
  executor_.take_current_streams();
  arena_.recall();
  boundary_.begin(false);
  return describe(program_, blueprint_, stats(), measure(program_, blueprint_, boundary_, executor_));
}

}  // namespace kiln::detail
