#include "plan.h"

#include <algorithm>

#include "explain.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {

Plan::Plan(Program program, const CompileOptions& options, Arena& arena, KeptCopies& copies)
    : program_(std::move(program)),
      arena_(arena),
      gpu_(find_only_gpu(program_)),
      blueprint_(make_blueprint(program_, {.lanes = gpu_ && options.overlap ? max_lanes : 1})),
      boundary_(program_, gpu_) {
  for (const WeightCopy& wanted : program_.weight_copies) {
    const auto input = std::ranges::find(program_.in_place, impl_of(wanted.weight).storage);
    copies_.emplace_back(copies.provide(wanted), input - program_.in_place.begin());
  }
  executor_.emplace(program_, blueprint_, boundary_, gpu_);
  take_memory();
}

void Plan::take_memory() {
  for (const Placement& placement : blueprint_.placements) arena_.place(placement);
  executor_->capture();
  generation_ = arena_.generation();
}

void Plan::prepare(const Binding& binding) {
  executor_->take_current_streams();
  if (needs_capture()) take_memory();
  for (size_t i = 0; i < binding.outputs.size(); ++i) {
    if (!program_.outputs[i].is_lent) binding.outputs[i]->allocate();
  }
}

void Plan::replay(const Binding& binding) {
  auto inputs = std::exchange(last_inputs_, std::nullopt).value_or(decltype(last_inputs_)::value_type());
  inputs.resize(binding.inputs.size());
  Stream stream;
  for (size_t i = 0; i < binding.inputs.size(); ++i) {
    const std::shared_ptr<Storage>& storage = binding.inputs[i].storage;
    if (stream.device() != storage->device()) stream = Stream::current(storage->device());
    storage->record_use(stream);
    if (program_.in_place[i] == nullptr) continue;
    auto& [last, address] = inputs[i];
    if (!names_storage(last, storage)) last = storage;  // assigning costs two atomics
    address = storage->data();
  }
  boundary_.load(binding, program_.draws > 0 ? take_draws(program_.draws) : RandomState(),
                 gpu_ && !(is_observed() && needs_single_launches()));
  for (const auto& [copy, input] : copies_) copy->refresh(binding.inputs[input]);
  executor_->run();
  for (const auto& [copy, input] : copies_) copy->mark_fresh(binding.inputs[input]);
  boundary_.store(binding);
  for (size_t i = 0; i < binding.outputs.size(); ++i) {
    if (program_.outputs[i].is_lent) arena_.lend(impl_of(program_.outputs[i].bytes).storage, binding.outputs[i]);
  }
  last_inputs_ = std::move(inputs);
}

CompileStats Plan::stats() const {
  size_t bytes = 0;
  for (const Placement& placement : blueprint_.placements) bytes += placement.bytes;
  for (const WeightCopy& kept : program_.weight_copies) bytes += kept.copy.nbytes();
  return {.calls = static_cast<int>(program_.calls.size()),
          .planned_bytes = bytes,
          .is_graph = gpu_.has_value(),
          .lanes = blueprint_.schedule.lanes};
}

std::string Plan::explain(const ExplainOptions& options) {
  if (!options.measure) return describe(program_, blueprint_, stats(), {});
  require_in("explain", last_inputs_ && !needs_capture(),
             "the step's last call failed, so it cannot be measured. Call it again first");
  const auto is_in_place = [](const auto& input) {
    const std::shared_ptr<Storage> storage = input.first.lock();
    return input.second == nullptr || (storage != nullptr && storage->data() == input.second);
  };
  arena_.take_current_streams();
  executor_->take_current_streams();
  arena_.end_loans();
  require_in("explain", settings_ == current_settings() && std::ranges::all_of(*last_inputs_, is_in_place),
             "the step cannot be measured, because a setting or a tensor that its plan depends on has changed since "
             "its last call. Call it again first");
  boundary_.clear();
  return describe(program_, blueprint_, stats(), measure(program_, blueprint_, boundary_, *executor_));
}

}  // namespace kiln::detail
