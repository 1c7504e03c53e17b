#pragma once

#include <optional>

#include "kiln/ops/operand.h"

namespace kiln {

/// The square root. Integers give f32.
Tensor sqrt(const Tensor& x);

/// sqrt's backward rule, from its output `y` and the upstream gradient `dy`, of one shape and dtype: 0.5 dy / y, and
/// 0 where 0.5 dy is 0, so that an unused element at y = 0 gives no NaN.
Tensor sqrt_grad(const Tensor& y, const Tensor& dy);
/// `sqrt_grad`, written into `out`, which may be any view. The tape records nothing.
void sqrt_grad_out(const Tensor& out, const Tensor& y, const Tensor& dy);

/// e to the power x. Integers give f32.
Tensor exp(const Tensor& x);
/// The natural logarithm. Integers give f32.
Tensor log(const Tensor& x);
/// log(1 + x), which keeps its digits where x is near 0. Integers give f32.
Tensor log1p(const Tensor& x);
/// `x` to the power `exponent`.
Tensor pow(const Operand& x, const Operand& exponent);
/// exp(x) - 1, which keeps its digits where x is near 0. Integers give f32.
Tensor expm1(const Tensor& x);
/// The logarithm to base 2. Integers give f32.
Tensor log2(const Tensor& x);
/// x * x.
Tensor square(const Tensor& x);
/// 1 / x. Integers give f32.
Tensor reciprocal(const Tensor& x);

/// 1 / sqrt(x). Integers give f32.
Tensor rsqrt(const Tensor& x);

/// The sine of radians. Integers give f32.
Tensor sin(const Tensor& x);
/// The cosine of radians. Integers give f32.
Tensor cos(const Tensor& x);
/// The tangent of radians. Integers give f32.
Tensor tan(const Tensor& x);
/// The angle from -pi / 2 to pi / 2 that has this sine. Integers give f32.
Tensor asin(const Tensor& x);
/// The angle from 0 to pi that has this cosine. Integers give f32.
Tensor acos(const Tensor& x);
/// The angle from -pi / 2 to pi / 2 that has this tangent. Integers give f32.
Tensor atan(const Tensor& x);
/// The angle, from -pi to pi, of the point that lies `other` to the right and `x` up. Integers give f32.
Tensor atan2(const Tensor& x, const Tensor& other);

/// The error function. Integers give f32.
Tensor erf(const Tensor& x);
/// The logarithm of the gamma function's absolute value. Integers give f32.
Tensor lgamma(const Tensor& x);
/// The derivative of `lgamma`. Integers give f32.
Tensor digamma(const Tensor& x);

/// |x|, whose gradient at 0 is 0.
Tensor abs(const Tensor& x);
/// 1 where `x` is positive, -1 where it is negative, and otherwise 0, also for NaN. Its gradient is 0.
Tensor sign(const Tensor& x);

/// The next whole number downward, in the same dtype. Its gradient is 0.
Tensor floor(const Tensor& x);
/// The next whole number upward, in the same dtype. Its gradient is 0.
Tensor ceil(const Tensor& x);

/// Options of `round`.
struct RoundOptions {
  int64_t decimals = 0;  ///< The places to keep after the point. With -2 it rounds to hundreds.
};

/// The nearest whole number, in the same dtype; of two, the even one. Its gradient is 0.
/// Python takes the options from `decimals` on by keyword only.
Tensor round(const Tensor& x, const RoundOptions& options = {});

/// What is left of `x` by a division that rounds down, and so has the sign of `other`. Of integers, a divisor that is
/// the number 0 is an error, and a 0 in a tensor gives 0.
Tensor remainder(const Operand& x, const Operand& other);
/// The same as an operator.
inline Tensor operator%(const Operand& a, const Operand& b) { return remainder(a, b); }

/// x + weight * (end - x), which at a weight of 1 is exactly `end`.
Tensor lerp(const Tensor& x, const Tensor& end, const Operand& weight);

/// The smaller of each pair; NaN if either is. In a tie each gets half of the gradient.
Tensor minimum(const Operand& x, const Operand& other);
/// The larger of each pair; NaN if either is. In a tie each gets half of the gradient.
Tensor maximum(const Operand& x, const Operand& other);

/// `x` held between the bounds, of which one may be `{}`. At a bound the gradient goes to `x`.
Tensor clamp(const Tensor& x, const std::optional<Operand>& min = {}, const std::optional<Operand>& max = {});

/// What `nan_to_num` writes.
struct NanToNumOptions {
  std::optional<double> nan = {};     ///< By default 0.
  std::optional<double> posinf = {};  ///< By default the dtype's largest finite value.
  std::optional<double> neginf = {};  ///< By default its least.
};

/// `x` with numbers in place of NaN and the infinities, which get no gradient.
Tensor nan_to_num(const Tensor& x, const NanToNumOptions& options = {});

}  // namespace kiln
