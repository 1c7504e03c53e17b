#pragma once

#include "rewriter.h"

namespace kiln::detail {

/// Runs every pass over a traced program. Under an observer of values, such as AnomalyMode, which must meet each op
/// that the user called, it runs none; the plan then holds only while there is one.
void rewrite(Program& program);

// The passes, each in a file of its name. passes.cpp gives their order.

/// Removes calls whose writes nothing needs.
void drop_dead_calls(Rewriter& rewriter);
/// Joins `layer_norm` or `rms_norm` with the add before it and the cast to 16 bits after it.
void fuse_row_norms(Rewriter& rewriter);
/// Joins their gradient with the cast before it, and with the add, the cast and the sum down its columns after it.
void fuse_row_norm_grads(Rewriter& rewriter);
/// Has attention write its gradients where `cat` would copy them.
void join_attention_grads(Rewriter& rewriter);
/// Makes one op of a batch_norm and the relu after it, and one of their gradients.
void fuse_batch_norm_relu(Rewriter& rewriter);
/// Moves a relu, and its gradient, to the small side of the max pooling that follows it.
void pool_before_relu(Rewriter& rewriter);
/// Has a max pooling add the bias of the convolution before it, where that would take a pass of its own.
void add_bias_in_pooling(Rewriter& rewriter);
/// Takes a sum over the images of a max pooling's gradient, such as a bias's gradient, from the pooled side.
void sum_before_unpooling(Rewriter& rewriter);
/// Folds a relu's gradient into the input gradient of the convolution after it, where the kernel can apply it.
void fold_relu_into_conv_grads(Rewriter& rewriter);
/// Folds a relu into the `linear` before it, and a relu's gradient into the product before it, where that pays.
void fold_relu_into_products(Rewriter& rewriter);
/// Has the product that gives a weight's gradient also sum the bias's, where that pays.
void fold_bias_gradients(Rewriter& rewriter);
/// Has a bf16 product that is only cast to f32 write f32 itself.
void widen_products(Rewriter& rewriter);
/// Folds a relu into a convolution of few input channels, and the gradients of that and the bias into the weight's.
/// On the CPU it folds a relu into any convolution.
void fold_into_first_layer(Rewriter& rewriter);
/// Joins a dropout with the copy from or to channels-last beside it, and with a relu or its gradient beyond that.
void transpose_in_dropout(Rewriter& rewriter);
/// Lowers the peak of memory, by making large activations again where the backward pass reads them.
void recompute_activations(Rewriter& rewriter);
/// Turns the first sum into a tensor of zeros, such as a gradient's, into a copy.
void drop_zeroing(Rewriter& rewriter);
/// Removes copies that change neither dtype nor layout, where one tensor can serve as both.
void drop_copies(Rewriter& rewriter);
/// Does once an elementwise op or a cast that the step repeats on the same values.
void merge_repeated_calls(Rewriter& rewriter);
/// Runs once, while compiling, what makes small constants, such as the 1 that a backward pass starts from.
void fold_constants(Rewriter& rewriter);
/// Has the optimizer's calls scale the gradients that `clip_grad_norm_` would scale just before them.
void clip_in_update(Rewriter& rewriter);
/// Has the optimizer's call write the 16-bit copies of its weights, which the next replay would begin by making.
void cast_in_update(Rewriter& rewriter);

}  // namespace kiln::detail
