#include "column_sum.h"
#include "formulas.h"
#include "kiln/kernel/convert.h"
#include "kiln/kernel/layout.h"
#include "kiln/ops.h"

namespace kiln::detail {
namespace {

using Fold = Formula::Fold;

/// A smaller matrix is summed out of the cache, beside the critical path.
constexpr size_t least_bytes = size_t{4} << 20;

bool is_worth_folding(const Tensor& matrix) {
  return matrix.nbytes() >= least_bytes && matrix.size(0) >= Fold::most_terms && matrix.size(1) % Fold::multiple == 0;
}

bool fold(const Rewriter& rewriter, Formulas& formulas, int step, const Tensor& stored) {
  const std::optional<SumDownColumns> found = find_column_sum(rewriter, step, stored);
  if (!found || !is_worth_folding(found->matrix)) return false;
  const Tensor& matrix = found->matrix;
  Formula formula = *formulas.at(step);
  const std::optional<int> node = node_stored_in(formula, matrix);
  if (!node) return false;
  std::vector<int> steps = found->steps;
  steps.insert(steps.begin(), step);
  const auto body = [&](Fusion& fusion) -> TensorList {
    const Tensor parts = empty({ceil_div(matrix.size(0), Fold::most_terms), matrix.size(1)},
                               {compute_dtype(matrix.dtype()), matrix.device()});
    formula.fold = {parts, *node};
    fusion.formulas = {formula};
    call_fused(fusion);
    return {sum(parts, 0).view(found->result.shape())};
  };
  return formulas.fuse(steps, {found->result}, body).has_value();
}

}  // namespace

void fold_column_sums(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (formulas.at(step) == nullptr) continue;
    for (const Formula::Store& store : std::vector(formulas.at(step)->stores)) {
      if (fold(rewriter, formulas, step, store.array.tensor)) break;
    }
  }
}

}  // namespace kiln::detail
