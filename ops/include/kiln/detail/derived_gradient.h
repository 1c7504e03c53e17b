#pragma once

#include "kiln/kernel/elementwise.h"

/// Gradients of elementwise ops that come from their functors' text. Both functions throw an Error, which says what
/// stood in the way, if that cannot be differentiated.
namespace kiln::detail {

/// Gives the record its `keeps` and its `backward`.
void derive_rule(OpRecord& record, const FunctorText& functor);

/// The gradient of one operand of an op that has a functor, in the output's shape, whatever rule the op has itself.
Tensor derived_gradient(const Op& op, size_t operand, const Sample& call, const Tensor& upstream);

}  // namespace kiln::detail
