// One call of a compiled function, from its host code to its launch.
#include <mutex>

#include "fixed_recorder.h"
#include "kiln/compile.h"
#include "kiln/detail/draw_log.h"
#include "kiln/detail/gpu.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/kernel/require.h"
#include "plan_store.h"

namespace kiln::detail {
namespace {

/// Runs host code under a recorder, and then its calls, by a plan if it has or gets one.
class Runner {
 public:
  explicit Runner(const CompileOptions& options) : store(options) {}

  TensorList run(const TensorList& arguments, const std::function<TensorList()>& step,
                 std::shared_ptr<RuleCompiler> rules) {
    if (!store.is_worth_recording()) return run_eagerly(step);
    Recorder recorder(std::move(rules), room_);
    Recording& recording = recorder.recording();
    TensorList results;
    Plan* plan = nullptr;
    try {
      for (const Tensor& argument : arguments) recorder.expect_to_move(argument);
      results = recorder.record(step);
      take_inputs(recording.binding);
      plan = store.plan_for(recording);
      if (plan != nullptr) plan->prepare(recording.binding);
      recorder.drop_old_gradients();
      if (plan != nullptr) store.arena().end_loans();
    } catch (...) {
      results.clear();
      recorder.undo();
      recorder.rescue_kept_tensors();
      throw;
    }
    try {
      plan != nullptr ? replay(*plan, recording.binding) : run_once(recording, Writes::run);
    } catch (...) {
      recorder.undo();
      throw;
    }
    room_ = recorder.room();
    return results;
  }

  TensorList run_fixed(const TensorList& arguments, const PlanCache::Function& function,
                       const std::function<std::shared_ptr<RuleCompiler>()>& make_rules) {
    const std::vector<ArgumentSignature> signature = ArgumentSignature::of(arguments);
    const auto fits = [&](const PlanStore::Entry& entry) { return entry.fixed->fits(signature, arguments); };
    const PlanStore::Entry* entry = store.find(fits);
    if (entry == nullptr) {
      store.erase_if([](const PlanStore::Entry& old) { return old.fixed->is_dead(); });
      if (!store.admits(hash_of(signature))) return run_eagerly([&] { return function(arguments); });
      entry = &trace(arguments, function, make_rules());
    }
    const Binding binding = entry->fixed->bind(arguments);
    take_inputs(binding);
    entry->plan->prepare(binding);
    entry->fixed->begin(binding, arguments);
    store.arena().end_loans();
    replay(*entry->plan, binding);
    return entry->fixed->end(binding, arguments);
  }

  PlanStore store;

 private:
  static uint64_t hash_of(const std::vector<ArgumentSignature>& signature) {
    uint64_t hash = 0;
    for (const ArgumentSignature& argument : signature) {
      for (const int64_t size : argument.layout.shape) hash = mixed(hash, size);
    }
    return hash;
  }

  /// An input that lies in the arena must leave it before a plan sees its address.
  void take_inputs(const Binding& binding) {
    store.arena().take_current_streams();
    for (const Input& input : binding.inputs) {
      if (store.arena().has_lent(*input.storage)) input.storage->end_loan();
    }
  }

  static void replay(Plan& plan, const Binding& binding) {
    try {
      plan.replay(binding);
    } catch (...) {
      for (const auto& output : binding.outputs) output->drop_memory();  // they hold no values
      throw;
    }
  }

  const PlanStore::Entry& trace(const TensorList& arguments, const PlanCache::Function& function,
                                std::shared_ptr<RuleCompiler> rules) {
    FixedRecorder recorder(std::move(rules), arguments);
    try {
      store.arena().take_current_streams();
      std::unique_ptr<FixedStep> fixed = recorder.record(function);
      PlanStore::Entry& entry = store.add(recorder.recording());
      entry.fixed = std::move(fixed);
      return entry;
    } catch (...) {
      recorder.undo();
      recorder.rescue_kept_tensors();
      throw;
    }
  }

  static TensorList run_eagerly(const std::function<TensorList()>& step) {
    const uint64_t first_entry = TapeEntry::next_number();
    TensorList results = step();
    detach_spent(results, first_entry);
    return results;
  }

  Recorder::Room room_;
};

/// The plans for the backward passes of a function's results. They may outlive the function, and run on any thread.
struct BackwardPlans {
  explicit BackwardPlans(const CompileOptions& options) : runner({options.rewrite, options.overlap}) {}

  std::mutex mutex;
  Runner runner;
};

class RulesOfCall final : public RuleCompiler {
 public:
  explicit RulesOfCall(std::shared_ptr<BackwardPlans> plans) : plans_(std::move(plans)) {}

  void run(const std::function<void()>& rules) override {
    const std::unique_lock turn(plans_->mutex, std::try_to_lock);
    if (!turn) return rules();
    const auto step = [&] {
      rules();
      return TensorList();
    };
    plans_->runner.run({}, step, std::make_shared<RulesOfCall>(plans_));
  }

 private:
  std::shared_ptr<BackwardPlans> plans_;
};

}  // namespace

struct PlanCache::State {
  explicit State(const CompileOptions& options) : runner(options), backward(std::make_shared<BackwardPlans>(options)) {}

  Runner runner;
  std::shared_ptr<BackwardPlans> backward;
};

PlanCache::PlanCache(const CompileOptions& options) : state_(std::make_unique<State>(options)) {}
PlanCache::~PlanCache() = default;
PlanCache::PlanCache(PlanCache&&) noexcept = default;
PlanCache& PlanCache::operator=(PlanCache&&) noexcept = default;

bool PlanCache::is_fixed() const {
  return state_->runner.store.options().fixed && current_tracer() == nullptr && DrawLog::current() == nullptr;
}

TensorList PlanCache::run(const TensorList& arguments, const Function& function) {
  if (current_tracer() != nullptr) return function(arguments);    // it becomes part of the step that calls it
  if (DrawLog::current() != nullptr) return function(arguments);  // a plan could not repeat its draws
  gpu::throw_index_error_if_any();
  const auto make_rules = [&] { return std::make_shared<RulesOfCall>(state_->backward); };
  if (is_fixed()) return state_->runner.run_fixed(arguments, function, make_rules);
  return state_->runner.run(
      arguments, [&] { return function(arguments); }, make_rules());
}

CompileStats PlanCache::stats() const { return state_->runner.store.stats(); }

std::string PlanCache::explain(const ExplainOptions& options) const {
  forbid_in_trace("explain");
  const PlanStore::Entry* const last = state_->runner.store.last();
  require_in("explain", last != nullptr, "the step has no plan before its first call");
  return last->plan->explain(options);
}

void fail_fixed_types() {
  fail(
      "compile: a fixed step takes tensors, and returns nothing, a Tensor, a TensorList, or a pair, tuple or array of "
      "tensors. Pass a value that changes as a tensor, or compile without `fixed`");
}

}  // namespace kiln::detail
