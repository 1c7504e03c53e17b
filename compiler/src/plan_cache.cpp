#include <algorithm>
#include <list>

#include "kiln/compile.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel/require.h"
#include "passes/passes.h"
#include "plan.h"

namespace kiln::detail {
namespace {

constexpr size_t most_plans = 16;

}  // namespace

struct PlanCache::State {
  CompileOptions options;
  Arena arena;
  KeptCopies copies;
  std::list<Plan> plans;  // the last one used comes first
  int traces = 0;
};

PlanCache::PlanCache(const CompileOptions& options) : state_(std::make_unique<State>()) { state_->options = options; }
PlanCache::~PlanCache() = default;
PlanCache::PlanCache(PlanCache&&) noexcept = default;
PlanCache& PlanCache::operator=(PlanCache&&) noexcept = default;

TensorList PlanCache::run(const TensorList& arguments, const Function& function) {
  if (current_tracer() != nullptr) {  // inside another compiled step, it becomes part of that one
    TensorList results = function(arguments);
    for (Tensor& result : results) result = result.defined() ? result.detach().clone() : Tensor();
    return results;
  }
  std::vector<ArgumentSignature> signature;
  signature.reserve(arguments.size());
  for (const Tensor& argument : arguments) signature.push_back(ArgumentSignature::of(argument));

  std::list<Plan>& plans = state_->plans;
  const auto found =
      std::find_if(plans.begin(), plans.end(), [&](const Plan& plan) { return plan.fits(signature, arguments); });
  if (found != plans.end()) {
    plans.splice(plans.begin(), plans, found);
  } else {
    Program program = trace(function, arguments);
    if (state_->options.rewrite) rewrite(program);
    if (plans.size() == most_plans) plans.pop_back();
    plans.emplace_front(std::move(program), state_->options, state_->arena, state_->copies);
    ++state_->traces;
  }
  return plans.front().run(arguments);
}

CompileStats PlanCache::stats() const {
  CompileStats stats = state_->plans.empty() ? CompileStats{} : state_->plans.front().stats();
  stats.plans = static_cast<int>(state_->plans.size());
  stats.traces = state_->traces;
  return stats;
}

std::string PlanCache::explain(const ExplainOptions& options) const {
  forbid_in_trace("explain");
  require_in("explain", !state_->plans.empty(), "the step has no plan before its first call");
  return state_->plans.front().explain(options);
}

}  // namespace kiln::detail
