#pragma once

#include "kiln/ops/operand.h"

/// Elementwise functions broadcast their operands and promote their dtypes as PyTorch does.
namespace kiln {

/// x + other.
Tensor add(const Operand& x, const Operand& other);
/// x - other.
Tensor sub(const Operand& x, const Operand& other);
/// x * other.
Tensor mul(const Operand& x, const Operand& other);
/// True division: integers give f32.
Tensor div(const Operand& x, const Operand& other);
/// -x.
Tensor neg(const Tensor& x);

/// The same as operators.
inline Tensor operator+(const Operand& a, const Operand& b) { return add(a, b); }
inline Tensor operator-(const Operand& a, const Operand& b) { return sub(a, b); }
inline Tensor operator*(const Operand& a, const Operand& b) { return mul(a, b); }
inline Tensor operator/(const Operand& a, const Operand& b) { return div(a, b); }
inline Tensor operator-(const Tensor& x) { return neg(x); }

/// These write into `a`, which may be any view. The tape records the write, as it does `Tensor::copy_`.
void operator+=(const Tensor& a, const Operand& b);
void operator-=(const Tensor& a, const Operand& b);
void operator*=(const Tensor& a, const Operand& b);
void operator/=(const Tensor& a, const Operand& b);

}  // namespace kiln
