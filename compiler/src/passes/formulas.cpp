#include "formulas.h"

namespace kiln::detail {

Formulas::Formulas(Rewriter& rewriter, const std::set<const Op*>& refused, const KernelLoader& loader)
    : rewriter_(rewriter) {
  std::map<DeviceType, std::string> obstacles;  // asked once, since looking for a missing NVRTC is slow
  for (int step = 0; step < rewriter.size(); ++step) {
    const Call* const call = rewriter.call(step);
    if (call == nullptr || refused.contains(&call->op())) continue;
    std::optional<Formula> formula = formula_of(*call);
    if (!formula) continue;
    const auto [obstacle, is_new] = obstacles.try_emplace(call->device().type());
    if (is_new) obstacle->second = loader.why_unavailable(call->device());
    if (obstacle->second.empty()) {
      traced_.emplace(step, std::move(*formula));
    } else if (is_new) {
      why_unavailable_ = obstacle->second;
    }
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

}  // namespace kiln::detail
