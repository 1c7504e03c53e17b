#include "formulas.h"

#include "passes.h"

namespace kiln::detail {
namespace {

/// Adds the ops of these fusions whose functors NVRTC cannot compile. Returns whether there were any.
bool refuse_culprits(const std::vector<const Fusion*>& failed, std::set<const Op*>& refused) {
  const size_t before = refused.size();
  for (const Fusion* fusion : failed) {
    for (const Formula& formula : fusion->formulas) {
      for (const Formula::Node& node : formula.nodes) {
        if (node.op != nullptr && !refused.contains(node.op) && !functor_compiles(*node.op)) refused.insert(node.op);
      }
    }
  }
  return refused.size() > before;
}

}  // namespace

Formulas::Formulas(Rewriter& rewriter, const std::set<const Op*>& refused) : rewriter_(rewriter) {
  std::optional<bool> can_fuse_on_gpu;  // asked once, since looking for a missing NVRTC is slow
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const call = rewriter.call(step);
    if (call == nullptr || refused.contains(&call->op())) continue;
    std::optional<Formula> formula = formula_of(*call);
    if (!formula) continue;
    if (call->device().is_cuda() && !can_fuse_on_gpu) can_fuse_on_gpu = rtc::why_unavailable().empty();
    if (call->device().is_cpu() || can_fuse_on_gpu == true) traced_.emplace(step, std::move(*formula));
  }
}

const Formula* Formulas::at(int step) const {
  if (const auto traced = traced_.find(step); traced != traced_.end()) return &traced->second;
  const auto fused = fused_.find(step);
  if (fused == fused_.end()) return nullptr;
  const std::vector<Formula>& formulas = fused->second->formulas;
  return formulas.size() == 1 && !formulas[0].fold ? formulas.data() : nullptr;
}

std::optional<int> Formulas::fuse(const std::vector<int>& steps, std::vector<Formula> formulas) {
  return fuse(steps, {}, [&](Fusion& fusion) {
    fusion.formulas = std::move(formulas);
    call_fused(fusion);
    return TensorList();
  });
}

std::optional<int> Formulas::fuse(const std::vector<int>& steps, const TensorList& old,
                                  const std::function<TensorList(Fusion&)>& body) {
  const std::optional<int> place = rewriter_.meeting_place(steps);
  const auto fusion = std::make_shared<Fusion>();
  if (!place || !rewriter_.replace(steps, old, [&] { return body(*fusion); })) return {};
  for (const int step : steps) {
    traced_.erase(step);
    fused_.erase(step);
  }
  fused_.emplace(*place, fusion);
  return place;
}

std::vector<std::shared_ptr<Fusion>> Formulas::fusions() const {
  std::vector<std::shared_ptr<Fusion>> all;
  all.reserve(fused_.size());
  for (const auto& [step, fusion] : fused_) all.push_back(fusion);
  return all;
}

// Kernels are compiled last, all at once. A functor with a precompiled kernel may use names that NVRTC cannot see:
// then the work is done again without it.
void fuse_elementwise(Program& program) {
  const std::vector<Call> calls = program.calls;
  const std::vector<Origin> origins = program.origins;
  std::set<const Op*> refused;
  std::vector<const Fusion*> failed;
  std::vector<std::shared_ptr<Fusion>> fusions;
  do {
    Rewriter rewriter(program);
    Formulas formulas(rewriter, refused);
    fuse_chains(rewriter, formulas);
    fuse_siblings(rewriter, formulas);
    fold_column_sums(rewriter, formulas);
    batch_casts(rewriter, formulas);
    std::move(rewriter).finish();
    fusions = formulas.fusions();
    failed = load_fusions(fusions);
    if (failed.empty()) {
      program.attachments.insert(program.attachments.end(), fusions.begin(), fusions.end());
      return;
    }
    program.calls = calls;
    program.origins = origins;
  } while (refuse_culprits(failed, refused));
}

}  // namespace kiln::detail
