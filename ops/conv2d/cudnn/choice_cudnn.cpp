// Which of cuDNN's engines runs a problem. Its heuristics A, a decision tree, and B, a neural network, each suggest
// many. Either's first can take ten times as long as the best, which is nearly always among their first few.
#include <algorithm>
#include <cmath>

#include "conv2d/cudnn/plan.h"
#include "matmul/library_state.h"

namespace kiln::detail::conv::cudnn {
namespace {

/// Enough for an engine that transposes and pads every operand, and too little for one that unfolds all patches.
bool has_modest_workspace(const Layer& layer, const CudnnPlan& plan) {
  return times(plan.workspace_bytes) <= (128 << 20) + 3 * plain_work(layer, "").bytes;
}

void add_contenders(std::vector<Contender>& all, Device device, const CudnnProblem& problem,
                    cudnnBackendHeurMode_t mode) {
  constexpr size_t of_each_heuristic = 3;
  constexpr double worth_compiling = 4;  // microseconds: a smaller gain seldom repays the wait
  const size_t first = all.size();
  for (const Suggestion& suggestion : suggestions(device, problem, mode)) {
    if (all.size() == first + of_each_heuristic) break;
    if (!suggestion.is_acceptable(problem)) continue;
    const bool is_compiled = suggestion.is_compiled_at_run_time();
    if (is_compiled && all.size() > first) continue;  // their settings do not tell the slow ones apart
    const std::optional<CudnnPlan> plan = is_compiled ? std::nullopt : make_plan(device, suggestion);
    if (!is_compiled && !(plan && has_modest_workspace(problem.layer, *plan))) continue;
    const std::optional<Work> work = work_of(problem.layer, suggestion, plan ? plan->workspace_bytes : 0);
    all.push_back({suggestion, work ? work->microseconds() + (is_compiled ? worth_compiling : 0) : HUGE_VAL, plan});
  }
}

std::vector<Contender>& contenders_for(Device device, const CudnnProblem& problem) {
  auto& known = library_state<Cudnn>(device).contenders;
  if (const auto found = known.find(problem); found != known.end()) return found->second;
  std::vector<Contender> all;
  add_contenders(all, device, problem, CUDNN_HEUR_MODE_INSTANT);
  const double good = 1.3 * least_cudnn_microseconds(problem.layer);  // B takes 30 ms to answer, and A 3
  if (std::ranges::none_of(all, [&](const Contender& one) { return one.microseconds < good; }))
    add_contenders(all, device, problem, CUDNN_HEUR_MODE_B);
  if (all.empty()) add_contenders(all, device, problem, CUDNN_HEUR_MODE_FALLBACK);
  std::ranges::stable_sort(all, {}, &Contender::microseconds);
  return known[problem] = std::move(all);
}

}  // namespace

// An engine of an unknown kind, as on a newer GPU, is taken to be a plain tiled product.
std::optional<double> estimate_microseconds(Device device, const CudnnProblem& problem) {
  const gpu::DeviceScope scope(device);
  return gpu::with_room([&]() -> std::optional<double> {
    const std::vector<Contender>& all = contenders_for(device, problem);
    if (all.empty()) return {};
    if (std::isfinite(all.front().microseconds)) return all.front().microseconds;
    Work work = plain_work(problem.layer, problem.layer.has_tensor_cores ? "cudnn cutlass" : "cudnn old");
    count_tiles(work, problem.layer, product_of(problem.layer), {.splits = 0, .launches = problem.layer.groups});
    return work.microseconds();
  });
}

const CudnnPlan* find_cudnn_plan(Device device, const CudnnProblem& problem) {
  const gpu::DeviceScope scope(device);
  return gpu::with_room([&]() -> const CudnnPlan* {
    for (std::vector<Contender>& all = contenders_for(device, problem); !all.empty(); all.erase(all.begin())) {
      Contender& best = all.front();
      if (!best.plan) best.plan = make_plan(device, best.suggestion);
      if (best.plan) return &*best.plan;
    }
    return nullptr;
  });
}

}  // namespace kiln::detail::conv::cudnn
