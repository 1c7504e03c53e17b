#pragma once

#include "attention/attention.h"

/// Attention in other ops. It stores the weights, in f32 at least.
namespace kiln::attention {

/// Key or value with each head repeated, so that there is one for each head of query.
Tensor with_heads_of(const Tensor& query, const Tensor& x);

/// For the first five inputs of the op `attention`, in any shapes that broadcast. It draws its own dropout.
Tensor composed(const TensorList& inputs, const Attributes& attributes);

/// What the op `attention` gives, as a reference: large scores overflow.
TensorList composed_reference(const TensorList& inputs, const Attributes& attributes);

/// What the op `attention_grad` gives for these inputs, and for a gradient of `log_sum` if there is one.
TensorList composed_grad(const TensorList& inputs, const Attributes& attributes, const Tensor& dlog_sum = {});

}  // namespace kiln::attention
