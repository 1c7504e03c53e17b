// Which formulas become one.

#include "formulas.h"
#include "kiln/kernel/convert.h"
#include "kiln/ops/factory.h"
#include "kiln/ops/reduce.h"
#include "links.h"

namespace kiln::detail {
namespace {

/// With more loads, computations and stores, a kernel runs short of registers and is slow to compile.
bool fits_one_kernel(const Formula& formula) { return formula.nodes.size() + formula.stores.size() <= 32; }

std::optional<int> try_to_fuse(const Rewriter& rewriter, Formulas& formulas, int writer, int reader) {
  if (formulas.at(writer) == nullptr) return {};
  std::optional<Formula> joined = join(*formulas.at(writer), *formulas.at(reader));
  if (!joined) return {};
  std::erase_if(joined->stores, [&](const Formula::Store& store) {
    const Tensor& tensor = store.array.tensor;
    const int next = rewriter.next_user(writer, tensor);
    const bool reader_stores = rewriter.last_writer(reader + 1, tensor) == reader;
    return !reader_stores && !rewriter.is_needed(next == reader ? reader : writer, tensor);
  });
  if (!fits_one_kernel(*joined)) return {};
  return formulas.fuse({writer, reader}, {std::move(*joined)});
}

/// Fuses the step with one that it reads from, and returns where the two then stand.
std::optional<int> fuse_with_a_writer(const Rewriter& rewriter, Formulas& formulas, int step) {
  if (formulas.at(step) == nullptr) return {};
  for (const Formula::Node& node : formulas.at(step)->nodes) {
    if (node.kind != Formula::Node::Kind::load) continue;
    const int writer = rewriter.last_writer(step, node.array.tensor);
    if (const std::optional<int> place = try_to_fuse(rewriter, formulas, writer, step)) return place;
  }
  return {};
}

/// A smaller array is read from the cache the second time.
constexpr size_t uncached_bytes = size_t{4} << 20;
/// One of the two moves to the other, and its results then hold memory for longer.
constexpr int most_steps_apart = 3;

bool fuse_with_next_reader(const Rewriter& rewriter, Formulas& formulas, int step, const Tensor& tensor) {
  const int next = rewriter.next_user(step, tensor);
  if (next - step > most_steps_apart || formulas.at(next) == nullptr) return false;
  const Formula &first = *formulas.at(step), &second = *formulas.at(next);
  std::optional<Formula> joined = join(first, second);
  if (!joined || joined->nodes.size() == first.nodes.size() + second.nodes.size()) return false;  // no load is saved
  if (!fits_one_kernel(*joined)) return false;
  return formulas.fuse({step, next}, {std::move(*joined)}).has_value();
}

using Fold = Formula::Fold;

/// A small matrix is summed out of the cache, beside the critical path.
bool is_worth_folding(const Tensor& matrix) {
  return matrix.nbytes() >= uncached_bytes && matrix.size(0) >= Fold::most_terms &&
         matrix.size(1) % Fold::multiple == 0;
}

bool fold_sum_of(const Rewriter& rewriter, Formulas& formulas, int step, const Tensor& stored) {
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

void fuse_chains(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    for (std::optional<int> place = step; place;) place = fuse_with_a_writer(rewriter, formulas, *place);
  }
}

// An activation that is made again for the backward pass, and its gradient, both read its input.
void fuse_siblings(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (formulas.at(step) == nullptr) continue;
    for (const Formula::Node& node : std::vector(formulas.at(step)->nodes)) {
      if (node.kind != Formula::Node::Kind::load || node.array.tensor.nbytes() < uncached_bytes) continue;
      if (fuse_with_next_reader(rewriter, formulas, step, node.array.tensor)) break;
    }
  }
}

void fold_column_sums(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (formulas.at(step) == nullptr) continue;
    for (const Formula::Store& store : std::vector(formulas.at(step)->stores)) {
      if (fold_sum_of(rewriter, formulas, step, store.array.tensor)) break;
    }
  }
}

}  // namespace kiln::detail
