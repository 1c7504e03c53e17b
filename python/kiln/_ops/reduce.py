"""Functions that run along dimensions. A `dim` of None means all of them, and `keepdim` keeps each with size 1."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from .. import _kiln, _types
from .._types import DTypeLike, Ints

if TYPE_CHECKING:
    from .._tensor import Tensor

__all__ = [
    "ValuesAndIndices", "all", "allclose", "amax", "amin", "any", "argmax", "argmin", "cumsum", "equal", "log_softmax",
    "logsumexp", "max", "mean", "min", "norm", "softmax", "std", "sum", "sum_to_size", "topk", "var",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    """Elements that were picked along a dimension, and their int64 indices."""

    values: Tensor
    indices: Tensor


def _cast(input: Tensor, dtype: DTypeLike | None) -> Tensor:
    return input if dtype is None else _kiln.to_dtype(input, dtype)


def sum(input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The sum over `dim`. Without a dtype, integers and bools give int64."""
    return _cast(_kiln.sum(_cast(input, dtype), dim, keepdim), dtype)


def mean(input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DTypeLike | None = None) -> Tensor:
    """The mean of a floating tensor over `dim`. Of no elements it is NaN."""
    return _kiln.mean(_cast(input, dtype), dim, keepdim)


def var(
    input: Tensor,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    unbiased: bool | None = None,
) -> Tensor:
    """The variance over `dim`. `correction` is taken from the count in the divisor; `unbiased` sets it to 1 or 0."""
    return _kiln.var(input, dim, correction if unbiased is None else unbiased, keepdim)


def _range_scale(input: Tensor, dim: Ints | None) -> Tensor:
    """A power of two, and so an exact factor, that keeps squares in float32 from overflowing or vanishing."""
    top = amax(input.detach().abs(), dim, keepdim=True)
    return _kiln.where(top > 2.0**40, 2.0**-72, _kiln.where(top < 2.0**-30, 2.0**80, 1.0))


def std(
    input: Tensor,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    unbiased: bool | None = None,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    wide = input.float() if input.dtype in (_types.dtype.float16, _types.dtype.bfloat16) else input
    scale = _range_scale(wide, dim) if wide.dtype is _types.dtype.float32 and wide.numel() else None
    scaled = wide if scale is None else wide * scale
    variance = var(scaled, dim, correction=correction, keepdim=keepdim, unbiased=unbiased)
    root = _kiln.sqrt(variance.masked_fill(variance == 0, 0) if variance.requires_grad else variance)
    return _cast(root if scale is None else root / scale.reshape(root.shape), input.dtype)


def norm(input: Tensor, p: float | str | None = "fro", dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The vector norm over `dim`, for a positive and maybe infinite `p`; "fro" is 2. At 0 its gradient is 0."""
    if p is None or p == "fro":
        p = 2
    elif isinstance(p, str):
        raise _kiln.Error(f"norm: p is {p!r} but must be a number or 'fro'")
    return _kiln.norm(input, dim, p, keepdim)


def logsumexp(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """log(sum(exp(input))) over `dim`, with no overflow."""
    return _kiln.logsumexp(input, dim, keepdim)


def amax(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The largest over `dim`; NaN if any is. Ties share the gradient evenly."""
    return _kiln.amax(input, dim, keepdim)


def amin(input: Tensor, dim: Ints | None = (), keepdim: bool = False) -> Tensor:
    """The smallest over `dim`; NaN if any is. Ties share the gradient evenly."""
    return _kiln.amin(input, dim, keepdim)


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first maximum along `dim`, or in the flattened tensor. NaN counts as the largest value."""
    return _kiln.argmax(input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first minimum along `dim`, or in the flattened tensor. NaN counts as the smallest value."""
    return _kiln.argmin(input, dim, keepdim)


@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def max(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The maximum of all elements; along `dim`, the first one and its index; with a second tensor, `maximum`."""
    if dim is None:
        return _kiln.amax(input, None, keepdim)
    if isinstance(dim, _kiln.TensorBase):
        return _kiln.maximum(input, dim)
    return ValuesAndIndices(*_kiln.max(input, dim, keepdim))


@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def min(input: Tensor, dim: Tensor | None = None) -> Tensor: ...
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | ValuesAndIndices:
    """The minimum of all elements; along `dim`, the first one and its index; with a second tensor, `minimum`."""
    if dim is None:
        return _kiln.amin(input, None, keepdim)
    if isinstance(dim, _kiln.TensorBase):
        return _kiln.minimum(input, dim)
    return ValuesAndIndices(*_kiln.min(input, dim, keepdim))


def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim` is not 0."""
    return sum(input != 0, dim, keepdim) > 0


def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether no element over `dim` is 0."""
    return sum(input == 0, dim, keepdim) == 0


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether both have the same shape and elements."""
    return input.shape == other.shape and bool(all(input == other))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether |input - other| <= atol + rtol * |other| everywhere."""
    return np.allclose(input.numpy(), other.numpy(), rtol, atol, equal_nan)


def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """The `k` largest or smallest along `dim`, always in order. Of equal ones the first comes first."""
    return ValuesAndIndices(*_kiln.topk(input, k, dim, largest))


def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """The running sum along `dim`. Without a dtype, integers and bools give int64."""
    return _cast(_kiln.cumsum(_cast(input, dtype), dim), dtype)


def softmax(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """exp(input) / sum(exp(input)) along `dim`, with no overflow."""
    return _kiln.softmax(_cast(input, dtype), dim)


def log_softmax(input: Tensor, dim: int, *, dtype: DTypeLike | None = None) -> Tensor:
    """input - log(sum(exp(input))) along `dim`, with no overflow."""
    return _kiln.log_softmax(_cast(input, dtype), dim)


def sum_to_size(input: Tensor, *size: Ints) -> Tensor:
    """Undoes broadcasting: sums `input` down to a shape that broadcasts to its own."""
    return _kiln.sum_to_size(input, _types.unpack(size))
