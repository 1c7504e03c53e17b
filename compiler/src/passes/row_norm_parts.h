#pragma once

#include "links.h"

/// What the passes round row normalisations look for beside them. They take only contiguous tensors, so that a view in
/// another shape between two calls changes nothing.
namespace kiln::detail {

/// Whether one dtype has 16 bits and the other is f32, which holds all its values.
bool is_narrowing(DType wide, DType narrow);

/// A contiguous tensor in another shape, made with no op.
Tensor reshaped(const Tensor& tensor, const Shape& shape);

/// Whether one kernel can stand for `steps` and `candidate` and read `inputs`: the steps can meet, none of them
/// writes an input, and no two write one storage.
bool can_join(const Rewriter& rewriter, std::vector<int> steps, int candidate, const TensorList& inputs);

/// The first step that casts `wide`, as the last of `steps` left it, to 16 bits, if it can join them.
std::optional<int> find_narrowing(const Rewriter& rewriter, const std::vector<int>& steps, const Tensor& wide,
                                  const TensorList& inputs);

/// Replaces `steps` by one call, whose outputs take the places of `old` in their shapes.
void replace_by_call(Rewriter& rewriter, const std::vector<int>& steps, const TensorList& old, std::string_view op,
                     const TensorList& inputs, const Attrs& attrs);

}  // namespace kiln::detail
