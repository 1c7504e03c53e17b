#include "formulas.h"

#include <algorithm>

#include "../formula/epilogue.h"
#include "../formula/tiling.h"

namespace kiln::detail {

bool Formulas::is_available(const Call& call) {
  const auto [obstacle, is_new] = obstacles_.try_emplace(call.device().type());
  if (is_new) obstacle->second = loader_.why_unavailable(call.device());
  if (!obstacle->second.empty()) why_unavailable_ = obstacle->second;
  return obstacle->second.empty();
}

FormulaList Formulas::at(const Rewriter& rewriter, int step) {
  const Call* const call = rewriter.call(step);
  if (call == nullptr || refused_.contains(&call->op())) return {};
  if (const Fusion* const fusion = fusion_of(*call)) {
    const auto is_split = [](const Formula& formula) {
      return std::ranges::any_of(formula.stores, &Formula::Store::part_stride);
    };
    return fusion->host != nullptr || std::ranges::any_of(fusion->formulas, is_split) ? FormulaList()
                                                                                      : fusion->formulas;
  }
  FormulaList formulas = formulas_of(*call);
  const auto can_run = [](const Formula& formula) { return find_matrix(formula).has_value(); };
  return !formulas.empty() && std::ranges::all_of(formulas, can_run) && is_available(*call) ? formulas : FormulaList();
}

std::optional<int> Formulas::fuse(Rewriter& rewriter, const std::vector<int>& steps, FormulaList formulas) {
  const std::optional<int> place = rewriter.meeting_place(steps);
  std::vector<const Fusion*> replaced;
  replaced.reserve(steps.size());
  for (const int step : steps) replaced.push_back(fusion_of(*rewriter.call(step)));
  if (!place || !rewriter.replace(steps, [&] { call(std::move(formulas)); })) return {};
  for (const Fusion* fusion : replaced) fusions_.erase(fusion);
  return place;
}

void Formulas::call(FormulaList formulas, std::shared_ptr<Host> host) {
  const auto fusion = std::make_shared<Fusion>(Fusion{std::move(formulas), std::move(host)});
  fusions_.emplace(fusion.get(), fusion);
  fusion->host != nullptr ? call_hosted(*fusion) : call_fused(*fusion);
}

std::vector<std::shared_ptr<Fusion>> Formulas::fusions_in(const Program& program) const {
  std::vector<std::shared_ptr<Fusion>> all;
  for (const Call& call : program.calls) {
    if (const Fusion* const fusion = fusion_of(call)) all.push_back(fusions_.at(fusion));
  }
  return all;
}

// With more nodes or more large arrays, a kernel runs short of registers and is slow to compile.
bool settle(FormulaList& formulas) {
  constexpr size_t most_nodes = 80, most_large_arrays = 20;
  std::erase_if(formulas, [](const Formula& formula) { return formula.stores.empty(); });
  size_t words = 0, nodes = 0;
  for (Formula& formula : formulas) {
    formula.simplify();
    size_t large = 0;
    Formula::for_each_array(formula, [&](const Formula::Array& array) { large += array.axes() == formula.all_axes(); });
    words += count_words(formula);
    nodes += formula.nodes.size();
    if (formula.nodes.size() > most_nodes || large > most_large_arrays || !find_matrix(formula)) return false;
  }
  return words <= FusedKernel::most_words && nodes <= 2 * most_nodes;
}

}  // namespace kiln::detail
