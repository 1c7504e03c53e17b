#pragma once

#include "links.h"

namespace kiln::detail {

/// Runs every pass over a traced program. Under an observer of values, such as AnomalyMode, which must meet each op
/// that the user called, it runs none; the plan then holds only while there is one.
void rewrite(Program& program);

// The rows of the table in passes.cpp. Those that take a link are tried on each call of an op; the others see the whole
// program.

// needless_calls.cpp
/// Removes calls whose writes nothing needs.
void drop_dead_calls(Rewriter& rewriter);
/// Does once an elementwise op or a cast that the step repeats on the same values.
void merge_repeated_calls(Rewriter& rewriter);
/// Turns the first sum into a tensor of zeros, such as a gradient's, into a copy.
void drop_zeroing(Rewriter& rewriter, const Link& fill);
/// Removes a copy that changes neither dtype nor layout, where one tensor can serve as both.
void drop_copy(Rewriter& rewriter, const Link& copy);
/// Runs once, while compiling, what makes small constants, such as the 1 that a backward pass starts from.
void fold_constants(Rewriter& rewriter);

// merge_products.cpp: makes one of products that share an operand, or that are added up.
void merge_products(Rewriter& rewriter);

// joined_memory.cpp
/// Does once a `cat` that the step repeats on the same values.
void merge_repeated_cats(Rewriter& rewriter);
/// Gives the pieces of a `cat`, or the copies that share out a tensor, their memory inside the whole: see in_place.h.
void lay_pieces_in_place(Rewriter& rewriter);

// attention.cpp: has attention write its gradients where `cat` would copy them.
void join_attention_grads(Rewriter& rewriter, const Link& cat);

// pooling.cpp
/// Moves a relu, and its gradient, to the small side of the max pooling that follows it.
void pool_before_relu(Rewriter& rewriter, const Link& pool);
/// Has a max pooling add the bias of the convolution before it, where that would take a pass of its own.
void add_bias_in_pooling(Rewriter& rewriter, const Link& pool);
/// Takes a sum over the images of a max pooling's gradient, such as a bias's gradient, from the pooled side.
void sum_before_unpooling(Rewriter& rewriter, const Link& sum);

// products.cpp: has a product apply the relu or the relu's gradient after it, or sum the bias's gradient beside the
// weight's, where that pays.
void fold_relu_into_linear(Rewriter& rewriter, const Link& relu);
void fold_relu_grad_into_matmul(Rewriter& rewriter, const Link& mask);
void fold_bias_grad_into_matmul(Rewriter& rewriter, const Link& matmul);
/// Has a bf16 product that is only cast to f32 write f32 itself.
void widen_product(Rewriter& rewriter, const Link& cast);

// convolutions.cpp: the first two do the same for a convolution and its input's gradient, on the CPU or where the
// kernel declares `has_epilogue`.
void fold_relu_into_conv(Rewriter& rewriter, const Link& relu);
void fold_relu_grad_into_conv(Rewriter& rewriter, const Link& mask);
/// Has a weight's gradient whose kernel declares that apply the relu's gradient before it, and sum the bias's.
void fold_into_conv_weight_grad(Rewriter& rewriter, const Link& weight_grad);

// updates.cpp
/// Has the optimizer's calls scale the gradients that `clip_grad_norm_` would scale just before them.
void clip_in_update(Rewriter& rewriter, const Link& clip);
/// Has the optimizer's call write the 16-bit copies of its weights, which the next replay would begin by making.
void cast_in_update(Rewriter& rewriter);

// recompute_activations.cpp: lowers the peak of memory, by making large activations again for the backward pass.
void recompute_activations(Rewriter& rewriter);

}  // namespace kiln::detail
