#include "passes.h"

#include "formulas.h"

namespace kiln::detail {
namespace {

constexpr void (*passes[])(Rewriter&) = {
    drop_dead_calls,
    merge_repeated_calls,
    // Patterns of particular ops.
    fuse_row_norms,
    fuse_row_norm_grads,
    join_attention_grads,
    fuse_batch_norm_relu,
    pool_before_relu,
    add_bias_in_pooling,
    sum_before_unpooling,
    fold_relu_into_conv_grads,
    fold_relu_into_products,
    fold_bias_gradients,
    widen_products,
    fold_into_first_layer,
    transpose_in_dropout,
    // What they leave.
    drop_dead_calls,
    drop_zeroing,
    drop_copies,
    fold_constants,
    clip_in_update,
    cast_in_update,
    recompute_activations,
};

}  // namespace

void rewrite(Program& program) {
  if (are_values_observed()) return;
  // Most passes change nothing, and making the index costs more than they do.
  for (const auto* pass = std::begin(passes); pass != std::end(passes);) {
    Rewriter rewriter(program);
    while (pass != std::end(passes) && !rewriter.has_changed()) (*pass++)(rewriter);
    std::move(rewriter).finish();
  }
  fuse_elementwise(program, KernelLoader());
}

}  // namespace kiln::detail
