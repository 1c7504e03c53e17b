"""The functions whose Python form differs from their declaration in C++, which their extension function follows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from .. import _kiln, _types
from .._types import Ints

if TYPE_CHECKING:
    from .._tensor import Tensor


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


def squeeze(input: Tensor, dim: Ints | None = None) -> Tensor:
    """A view without those of these dimensions, by default all, whose size is 1."""
    return input.view(input.shape) if isinstance(dim, Sequence) and not dim else _kiln.squeeze(input, dim)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix; a vector or a scalar as it is."""
    if input.ndim > 2:
        raise _kiln.Error(f"t: needs at most 2 dimensions but the input is {list(input.shape)}; use transpose")
    return input.T


def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Views along `dim`: of one size, of which the last may be shorter, or of each of the sizes given."""
    if isinstance(split_size_or_sections, Sequence):
        return tuple(_kiln.split_with_sizes(tensor, split_size_or_sections, dim))
    return tuple(_kiln.split(tensor, split_size_or_sections, dim))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds `pad[0]` entries before the last dimension and `pad[1]` after it, then likewise for the one before it.

    A negative amount cuts. The mode is "constant", "reflect", "replicate" or "circular".
    """
    return _kiln.pad(input, pad, mode, 0 if value is None else value)


def _listed(tensors: tuple[Tensor | Sequence[Tensor], ...]) -> list[Tensor]:
    return [x for each in tensors for x in (each if isinstance(each, Sequence) else [each])]


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Views of vectors as the coordinates of a grid. With "xy" its first two dimensions are exchanged, as in a plot."""
    return tuple(_kiln.meshgrid(_listed(tensors), indexing))


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """Sums of products in Einstein's notation, as "bij,bjk->bik". The operands are multiplied from left to right."""
    return _kiln.einsum(equation, _listed(operands))


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The places of the elements that are not 0, as int64 [count, rank], or as a vector for each dimension."""
    return _kiln.nonzero(input if input.ndim else input.view(1)).unbind(1) if as_tuple else _kiln.nonzero(input)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """For each index, an int64 row of zeros with a 1 at that place. With -1 classes, the largest index is read."""
    return _kiln.one_hot(tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes)


def _single(name: str, value: Ints) -> int:
    if not isinstance(value, Sequence):
        return value
    if len(value) != 1:
        raise _kiln.Error(f"conv1d: the {name} must be one number, not {value}")
    return value[0]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates input [N, C, L] or [C, L] with weight [K, C / groups, S]. Padding may be "same" or "valid"."""
    if not isinstance(padding, str):
        padding = _single("padding", padding)
    return _kiln.conv1d(input, weight, bias, _single("stride", stride), padding, _single("dilation", dilation), groups)


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """The means of windows that cover the image and give `output_size`, in which None keeps a size."""
    if not isinstance(output_size, Sequence):
        return _kiln.adaptive_avg_pool2d(input, output_size)
    sizes = [input.size(dim) if size is None else size for dim, size in enumerate(output_size, -2)]
    return _kiln.adaptive_avg_pool2d(input, sizes)


class ValuesAndIndices(NamedTuple):
    """Elements that were picked along a dimension, and their int64 indices."""

    values: Tensor
    indices: Tensor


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


def std(
    input: Tensor,
    dim: Ints | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
    unbiased: bool | None = None,
) -> Tensor:
    """The square root of `var`. Where it is 0, so is its gradient."""
    return _kiln.std(input, dim, correction if unbiased is None else unbiased, keepdim)


def norm(input: Tensor, p: float | str | None = "fro", dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The vector norm over `dim`, for a positive and maybe infinite `p`; "fro" is 2. At 0 its gradient is 0."""
    if p is None or p == "fro":
        p = 2
    elif isinstance(p, str):
        raise _kiln.Error(f"norm: p is {p!r} but must be a number or 'fro'")
    return _kiln.norm(input, dim, p, keepdim)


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


def sum_to_size(input: Tensor, *size: Ints) -> Tensor:
    """Undoes broadcasting: sums `input` down to a shape that broadcasts to its own."""
    return _kiln.sum_to_size(input, _types.unpack(size))
