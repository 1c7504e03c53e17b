#include "formulas.h"

namespace kiln::detail {
namespace {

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

}  // namespace

void fuse_chains(const Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    for (std::optional<int> place = step; place;) place = fuse_with_a_writer(rewriter, formulas, *place);
  }
}

}  // namespace kiln::detail
