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
    {.whole = merge_repeated_calls},
    {.whole = share_index_sorts},
    // Patterns of particular ops.
    {{"index_add", choose_base_of_index_add}},
    {{"index_add", fold_terms_into_index_add}, {"sum", fold_selections_into_sum}},
    {{"layer_norm", fuse_row_norm}, {"rms_norm", fuse_row_norm}},
    {{"layer_norm_grad", fuse_row_norm_grad}, {"rms_norm_grad", fuse_row_norm_grad}},
    {{"cat", join_attention_grads}},
    {{"batch_norm_grad", fuse_batch_norm_relu_grad}},
    {{"relu", fuse_batch_norm_relu}},
    {{"max_pool2d", pool_before_relu}},
    {{"max_pool2d", add_bias_in_pooling}},
    {{"sum", sum_before_unpooling}},
    {{"relu_grad", fold_relu_grad_into_conv}},
    {{"relu", fold_relu_into_linear}, {"relu_grad", fold_relu_grad_into_matmul}},
    {{"matmul", fold_bias_grad_into_matmul}},
    {{"copy", widen_product}},
    {{"relu", fold_relu_into_conv}, {"conv2d_weight_grad", fold_into_conv_weight_grad}},
    {{"dropout", fold_copy_before_dropout}, {"copy", fold_copy_after_dropout}},
    // What they leave.
    {.whole = drop_dead_calls},
    {{"fill", drop_zeroing}},
    {{"copy", drop_copy}},
    {.whole = fold_constants},
    {{"clip_norm", clip_in_update}},
    {.whole = cast_in_update},
    {.whole = recompute_activations},
};

}  // namespace

void rewrite(Program& program) {
  if (are_values_observed()) return;
  // Most passes change nothing, and making the index costs more than they do.
  for (const auto* pass = std::begin(passes); pass != std::end(passes);) {
    Rewriter rewriter(program);
    while (pass != std::end(passes) && !rewriter.has_changed()) (pass++)->run(rewriter);
    std::move(rewriter).finish();
  }
  fuse_elementwise(program, KernelLoader());
  sort_indices_early(program);
}

}  // namespace kiln::detail
