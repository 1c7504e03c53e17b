"""Elementwise functions. They broadcast their operands and promote their dtypes as PyTorch does."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _kiln, _types

if TYPE_CHECKING:
    from .._tensor import Tensor

__all__ = [
    "abs", "add", "clamp", "cos", "div", "eq", "erf", "exp", "ge", "gelu", "gt", "le", "leaky_relu", "log", "lt",
    "masked_fill", "maximum", "minimum", "mul", "ne", "neg", "pow", "relu", "rsqrt", "sigmoid", "silu", "sin", "sqrt",
    "sqrt_grad", "sqrt_grad_out", "sub", "tanh", "where",
]  # fmt: skip


def _add_scaled(
    function: Callable[[Any, Any], Tensor], input: Tensor | float, other: Tensor | float, alpha: float
) -> Tensor:
    """function(input, alpha * other), rounded once: the product may not fit other's dtype, nor the sum's."""
    if alpha == 1:
        return function(input, other)
    if not isinstance(other, _kiln.TensorBase):
        return function(input, other * alpha)
    dtype = other.dtype if getattr(input, "dtype", None) == other.dtype else _kiln.mul(input, other).dtype
    if dtype not in (_types.dtype.float16, _types.dtype.bfloat16):
        return function(input, other.to(dtype) * alpha)
    wide = input.float() if isinstance(input, _kiln.TensorBase) else input
    return function(wide, other.float() * alpha).to(dtype)


def add(input: Tensor | float, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """input + alpha * other."""
    return _add_scaled(_kiln.add, input, other, alpha)


def sub(input: Tensor | float, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """input - alpha * other."""
    return _add_scaled(_kiln.sub, input, other, alpha)


def pow(input: Tensor | float, exponent: Tensor | float) -> Tensor:
    """`input` to the power `exponent`."""
    return _kiln.pow(input, exponent)


def mul(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input * other."""
    return _kiln.mul(input, other)


def div(input: Tensor | float, other: Tensor | float) -> Tensor:
    """True division: integers give float32."""
    return _kiln.div(input, other)


def minimum(input: Tensor | float, other: Tensor | float) -> Tensor:
    """The smaller of each pair; NaN if either is. In a tie each gets half of the gradient."""
    return _kiln.minimum(input, other)


def maximum(input: Tensor | float, other: Tensor | float) -> Tensor:
    """The larger of each pair; NaN if either is. In a tie each gets half of the gradient."""
    return _kiln.maximum(input, other)


def eq(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input == other, as a bool tensor."""
    return _kiln.eq(input, other)


def ne(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input != other, as a bool tensor."""
    return _kiln.ne(input, other)


def lt(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input < other, as a bool tensor."""
    return _kiln.lt(input, other)


def le(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input <= other, as a bool tensor."""
    return _kiln.le(input, other)


def gt(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input > other, as a bool tensor."""
    return _kiln.gt(input, other)


def ge(input: Tensor | float, other: Tensor | float) -> Tensor:
    """input >= other, as a bool tensor."""
    return _kiln.ge(input, other)


def neg(input: Tensor) -> Tensor:
    """-input."""
    return _kiln.neg(input)


def abs(input: Tensor) -> Tensor:
    """The absolute value, whose gradient at 0 is 0."""
    return _kiln.abs(input)


def sqrt(input: Tensor) -> Tensor:
    """The square root. Integers give float32."""
    return _kiln.sqrt(input)


def rsqrt(input: Tensor) -> Tensor:
    """1 / sqrt(input). Integers give float32."""
    return _kiln.rsqrt(input)


def exp(input: Tensor) -> Tensor:
    """e to the power `input`. Integers give float32."""
    return _kiln.exp(input)


def log(input: Tensor) -> Tensor:
    """The natural logarithm. Integers give float32."""
    return _kiln.log(input)


def sin(input: Tensor) -> Tensor:
    """The sine of radians. Integers give float32."""
    return _kiln.sin(input)


def cos(input: Tensor) -> Tensor:
    """The cosine of radians. Integers give float32."""
    return _kiln.cos(input)


def erf(input: Tensor) -> Tensor:
    """The error function. Integers give float32."""
    return _kiln.erf(input)


def relu(input: Tensor) -> Tensor:
    """max(input, 0). NaN stays NaN."""
    return _kiln.relu(input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _kiln.tanh(input)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-input))."""
    return _kiln.sigmoid(input)


def silu(input: Tensor) -> Tensor:
    """input * sigmoid(input)."""
    return _kiln.silu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`input` where it is positive, else negative_slope * input."""
    return _kiln.leaky_relu(input, negative_slope)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the standard normal distribution function at it, or with "tanh" a curve close to that."""
    return _kiln.gelu(input, approximate)


def sqrt_grad(y: Tensor, dy: Tensor) -> Tensor:
    """sqrt's backward rule, from its output and the upstream gradient: 0.5 dy / y, and 0 where 0.5 dy is 0."""
    return _kiln.sqrt_grad(y, dy)


def sqrt_grad_out(out: Tensor, y: Tensor, dy: Tensor) -> None:
    """`sqrt_grad`, written into `out`, which may be any view. The tape records nothing."""
    _kiln.sqrt_grad_out(out, y, dy)


def clamp(input: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    """`input` held between the bounds, of which one may be left out. At a bound the gradient goes to `input`."""
    return _kiln.clamp(input, min, max)


def where(condition: Tensor, input: Tensor | float, other: Tensor | float) -> Tensor:
    """`input` where the bool tensor `condition` holds, else `other`."""
    return _kiln.where(condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: float) -> Tensor:
    """`value` where the bool tensor `mask`, broadcast to the input's shape, holds; else `input`."""
    return _kiln.masked_fill(input, mask, value)
