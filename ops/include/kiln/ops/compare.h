#pragma once

#include "kiln/ops/operand.h"

namespace kiln {

/// x == other, as a bool tensor.
Tensor eq(const Operand& x, const Operand& other);
/// x != other, as a bool tensor.
Tensor ne(const Operand& x, const Operand& other);
/// x < other, as a bool tensor.
Tensor lt(const Operand& x, const Operand& other);
/// x <= other, as a bool tensor.
Tensor le(const Operand& x, const Operand& other);
/// x > other, as a bool tensor.
Tensor gt(const Operand& x, const Operand& other);
/// x >= other, as a bool tensor.
Tensor ge(const Operand& x, const Operand& other);

/// The same as operators.
inline Tensor operator==(const Operand& a, const Operand& b) { return eq(a, b); }
inline Tensor operator!=(const Operand& a, const Operand& b) { return ne(a, b); }
inline Tensor operator<(const Operand& a, const Operand& b) { return lt(a, b); }
inline Tensor operator<=(const Operand& a, const Operand& b) { return le(a, b); }
inline Tensor operator>(const Operand& a, const Operand& b) { return gt(a, b); }
inline Tensor operator>=(const Operand& a, const Operand& b) { return ge(a, b); }

/// Whether both have the same shape and elements. It waits for the GPU.
bool equal(const Tensor& x, const Tensor& other);

/// Options of `allclose`.
struct AllcloseOptions {
  double rtol = 1e-5;
  double atol = 1e-8;
  bool equal_nan = false;  ///< Whether NaN is close to NaN.
};

/// Whether |x - other| <= atol + rtol * |other| everywhere, once both are broadcast. It reads them on the host.
bool allclose(const Tensor& x, const Tensor& other, const AllcloseOptions& options = {});

/// Where neither is 0, as a bool tensor.
Tensor logical_and(const Tensor& x, const Operand& other);
/// Where either is not 0, as a bool tensor.
Tensor logical_or(const Tensor& x, const Operand& other);
/// Where exactly one is not 0, as a bool tensor.
Tensor logical_xor(const Tensor& x, const Operand& other);
/// Where `x` is 0, as a bool tensor.
Tensor logical_not(const Tensor& x);

/// The bits that are set in both, of integers or bools.
Tensor bitwise_and(const Operand& x, const Operand& other);
/// The bits that are set in either, of integers or bools.
Tensor bitwise_or(const Operand& x, const Operand& other);
/// The bits that are set in exactly one, of integers or bools.
Tensor bitwise_xor(const Operand& x, const Operand& other);
/// Integers with each bit inverted, or the opposite of bools.
Tensor bitwise_not(const Tensor& x);
/// Integers with their bits moved `other` places up.
Tensor bitwise_left_shift(const Operand& x, const Operand& other);
/// Integers with their bits moved `other` places down. A negative one stays negative.
Tensor bitwise_right_shift(const Operand& x, const Operand& other);

/// The same as operators.
inline Tensor operator&(const Operand& a, const Operand& b) { return bitwise_and(a, b); }
inline Tensor operator|(const Operand& a, const Operand& b) { return bitwise_or(a, b); }
inline Tensor operator^(const Operand& a, const Operand& b) { return bitwise_xor(a, b); }
inline Tensor operator~(const Tensor& x) { return bitwise_not(x); }
inline Tensor operator<<(const Operand& a, const Operand& b) { return bitwise_left_shift(a, b); }
inline Tensor operator>>(const Operand& a, const Operand& b) { return bitwise_right_shift(a, b); }

/// Where `x` is NaN, as a bool tensor.
Tensor isnan(const Tensor& x);
/// Where `x` is infinite, as a bool tensor.
Tensor isinf(const Tensor& x);
/// Where `x` is neither NaN nor infinite, as a bool tensor.
Tensor isfinite(const Tensor& x);

/// The places of the elements that are not 0, in row-major order, as i64 [count, rank]. It reads them on the host.
Tensor nonzero(const Tensor& x);
/// A vector of the elements where the bool tensor `mask` holds, once both are broadcast. It reads that on the host.
Tensor masked_select(const Tensor& x, const Tensor& mask);

/// `x` where the bool tensor `condition` holds, else `other`.
Tensor where(const Tensor& condition, const Operand& x, const Operand& other);

/// `value` where the bool tensor `mask`, broadcast to x's shape, holds; else `x`.
Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);

/// Each matrix of the last two dimensions, with zeros above a diagonal: 0 is the main one, 1 the next above.
Tensor tril(const Tensor& x, int64_t diagonal = 0);
/// Each matrix of the last two dimensions, with zeros below a diagonal: 0 is the main one, 1 the next above.
Tensor triu(const Tensor& x, int64_t diagonal = 0);

}  // namespace kiln
