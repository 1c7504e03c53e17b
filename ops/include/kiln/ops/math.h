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

/// 1 / sqrt(x). Integers give f32.
Tensor rsqrt(const Tensor& x);

/// The sine of radians. Integers give f32.
Tensor sin(const Tensor& x);
/// The cosine of radians. Integers give f32.
Tensor cos(const Tensor& x);

/// The error function. Integers give f32.
Tensor erf(const Tensor& x);

/// |x|, whose gradient at 0 is 0.
Tensor abs(const Tensor& x);

/// The smaller of each pair; NaN if either is. In a tie each gets half of the gradient.
Tensor minimum(const Operand& x, const Operand& other);
/// The larger of each pair; NaN if either is. In a tie each gets half of the gradient.
Tensor maximum(const Operand& x, const Operand& other);

/// `x` held between the bounds, of which one may be `{}`. At a bound the gradient goes to `x`.
Tensor clamp(const Tensor& x, const std::optional<Operand>& min = {}, const std::optional<Operand>& max = {});

}  // namespace kiln
