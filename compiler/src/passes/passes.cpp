#include "passes.h"

#include "formulas.h"

namespace kiln::detail {
namespace {

/// A rewrite that is tried on each call of an op.
struct Pattern {
  std::string_view op = {};
  void (*rewrite)(Rewriter&, const Link&) = nullptr;
};

/// One sweep through the calls with one or two patterns, or else a function of the whole program.
struct Pass {
  Pattern first = {}, second = {};
  void (*whole)(Rewriter&) = nullptr;

  void run(Rewriter& rewriter) const {
    if (whole != nullptr) return whole(rewriter);
    for (int step = 0; step < rewriter.size(); ++step) {
      for (const Pattern& pattern : {first, second}) {
        if (const Link link = link_at(rewriter, step, pattern.op)) pattern.rewrite(rewriter, link);
      }
    }
  }
};

constexpr Pass passes[] = {
    {.whole = drop_dead_calls},
    {{"softmax", fuse_written_attention}},
    {.whole = drop_dead_calls},
    {{"copy", drop_copy_after_attention}},
    {{"attention", share_repeated_heads}, {"attention_grad", share_repeated_heads}},
    {.whole = merge_repeated_calls},
    {.whole = share_index_sorts},
    {.whole = merge_products},
    {.whole = merge_repeated_cats},
    {.whole = drop_dead_calls},
    // Patterns of particular ops.
    {{"index_add", choose_base_of_index_add}},
    {{"index_add", fold_terms_into_index_add}, {"sum", fold_selections_into_sum}},
    {{"cat", join_attention_grads}},
    {{"max_pool2d", pool_before_monotonic}},
    {{"conv2d", split_off_bias}},
    {{"sum", sum_before_unpooling}},
    // What they leave.
    {.whole = drop_dead_calls},
    {{"fill", drop_zeroing}},
    {{"copy", drop_copy}},
    {.whole = fold_constants},
    {{"clip_norm", clip_in_update}},
    {.whole = cast_in_update},
    {.whole = recompute_activations},
    {.whole = lay_pieces_in_place},
};

}  // namespace

void rewrite(Program& program) {
  if (are_values_observed()) return;
  run_in_turn(program, passes, [](const Pass& pass, Rewriter& rewriter) { pass.run(rewriter); });
  fuse(program, KernelLoader());
  sort_indices_early(program);
}

}  // namespace kiln::detail
