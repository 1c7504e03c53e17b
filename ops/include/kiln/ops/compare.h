#pragma once

#include "kiln/ops/operand.h"

namespace kiln {

/// Elementwise comparisons, which give bool tensors.
Tensor eq(const Operand& a, const Operand& b);
Tensor ne(const Operand& a, const Operand& b);
Tensor lt(const Operand& a, const Operand& b);
Tensor le(const Operand& a, const Operand& b);
Tensor gt(const Operand& a, const Operand& b);
Tensor ge(const Operand& a, const Operand& b);

/// The same as operators.
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }

/// `a` where the bool tensor `condition` holds, else `b`.
Tensor where(const Tensor& condition, const Operand& a, const Operand& b);

/// `value` where the bool tensor `mask`, broadcast to x's shape, holds; else `x`.
Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);

/// Each matrix of the last two dimensions, with zeros above or below a diagonal: 0 is the main one, 1 the next above.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace kiln
