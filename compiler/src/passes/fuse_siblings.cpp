// An activation that is made again for the backward pass, and its gradient, both read its input.

#include "formulas.h"

namespace kiln::detail {
namespace {

/// A smaller array is read from the cache the second time.
constexpr size_t least_bytes = size_t{4} << 20;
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

}  // namespace

void fuse_siblings(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    if (formulas.at(step) == nullptr) continue;
    for (const Formula::Node& node : std::vector(formulas.at(step)->nodes)) {
      if (node.kind != Formula::Node::Kind::load || node.array.tensor.nbytes() < least_bytes) continue;
      if (fuse_with_next_reader(rewriter, formulas, step, node.array.tensor)) break;
    }
  }
}

}  // namespace kiln::detail
