"""Views, and functions that join, cut and pick. A view shares its elements, and gradients flow through it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from .. import _kiln
from .._types import Ints

if TYPE_CHECKING:
    from .._tensor import Tensor

__all__ = [
    "cat", "chunk", "clone", "detach", "flatten", "flip", "gather", "index_select", "narrow", "one_hot", "pad",
    "permute", "reshape", "scatter_add", "select", "split", "split_with_sizes", "squeeze", "stack", "t",
    "to_channels_last", "transpose", "tril", "triu", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip


def reshape(input: Tensor, shape: Ints) -> Tensor:
    """The same elements in another shape, of which one size may be -1: a view where that is possible, else a copy."""
    return _kiln.reshape(input, shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Reshapes the dimensions from `start_dim` to `end_dim`, both included, into one."""
    return _kiln.flatten(input, start_dim, end_dim)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Reshapes `dim` into several dimensions, of which one size may be -1."""
    shape, size = input.shape, input.size(dim)
    dim %= len(shape)
    rest = -math.prod(sizes)  # given, since an empty tensor leaves it open
    filled = [size // rest if each == -1 and rest > 0 else each for each in sizes]
    if math.prod(filled) != size:
        raise _kiln.Error(f"unflatten: the sizes {list(sizes)} do not multiply to {size}, that of dimension {dim}")
    return _kiln.reshape(input, (*shape[:dim], *filled, *shape[dim + 1 :]))


def squeeze(input: Tensor, dim: Ints | None = None) -> Tensor:
    """A view without those of these dimensions, by default all, whose size is 1."""
    if dim is not None and not isinstance(dim, Sequence):
        return _kiln.squeeze(input, dim)
    dims: Collection[int] = range(input.ndim) if dim is None else dim
    if input.ndim:
        dims = {each % input.ndim for each in dims if input.size(each) == 1}
    return _kiln.view(input, [size for each, size in enumerate(input.shape) if each not in dims])


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a dimension of size 1 inserted at `dim`."""
    return _kiln.unsqueeze(input, dim)


def permute(input: Tensor, dims: Ints) -> Tensor:
    """A view whose dimension i is dimension `dims[i]` of the input."""
    return _kiln.permute(input, dims)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions exchanged."""
    return _kiln.transpose(input, dim0, dim1)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix; a vector or a scalar as it is."""
    if input.ndim > 2:
        raise _kiln.Error(f"t: needs at most 2 dimensions but the input is {list(input.shape)}; use transpose")
    return input.T


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of entry `index` along `dim`, without that dimension."""
    return _kiln.select(input, dim, index)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` entries along `dim`, from `start` on."""
    size = input.size(dim)
    first = start + size if start < 0 else start
    if not 0 <= first <= first + length <= size:
        raise _kiln.Error(f"narrow: {length} entries from {start} do not lie in dimension {dim} of size {size}")
    return _kiln.slice(input, dim, first, first + length, 1)


def clone(input: Tensor) -> Tensor:
    """A contiguous copy, through which gradients flow."""
    return _kiln.clone(input)


def detach(input: Tensor) -> Tensor:
    """A view that the tape does not track."""
    return _kiln.detach(input)


def to_channels_last(input: Tensor) -> Tensor:
    """Images [N, C, H, W] with each pixel's channels next to one another in memory."""
    return _kiln.to_channels_last(input)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along `dim`, in their common dtype."""
    return _kiln.cat(tensors, dim)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dimension."""
    return _kiln.stack(tensors, dim)


def split(tensor: Tensor, split_size_or_sections: Ints, dim: int = 0) -> tuple[Tensor, ...]:
    """Views along `dim`: of one size, of which the last may be shorter, or of each of the sizes given."""
    if isinstance(split_size_or_sections, Sequence):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    return tuple(_kiln.split(tensor, split_size_or_sections, dim))


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of these sizes, which add up to that of `dim`."""
    return tuple(_kiln.split_with_sizes(input, split_sizes, dim))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of one size along `dim`, of which the last may be shorter."""
    if chunks < 1:
        raise _kiln.Error(f"chunk: the number of chunks must be positive, not {chunks}")
    size = input.size(dim)
    return split(input, (size + chunks - 1) // chunks if size else [0] * chunks, dim)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view of each entry along `dim`, without that dimension."""
    return tuple(_kiln.unbind(input, dim))


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Adds `pad[0]` entries before the last dimension and `pad[1]` after it, then likewise for the one before it.

    A negative amount cuts. The mode is "constant", "reflect", "replicate" or "circular".
    """
    return _kiln.pad(input, pad, mode, 0 if value is None else value)


def flip(input: Tensor, dims: Ints) -> Tensor:
    """A copy with these dimensions reversed."""
    return _kiln.flip(input, dims)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros above a diagonal: 0 is the main one, 1 the next above."""
    return _kiln.tril(input, diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with zeros below a diagonal: 0 is the main one, 1 the next above."""
    return _kiln.triu(input, diagonal)


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The entries along `dim` that `index`, of rank 0 or 1, names.

    An index out of range is an error: at once on the CPU, by the next synchronisation on a GPU.
    """
    return _kiln.index_select(input, dim, index)


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """In the shape of `index`, the elements whose place along `dim` it gives."""
    return _kiln.gather(input, dim, index)


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input`, with each element of `src` added at the place along `dim` that `index` gives, in a fixed order."""
    return _kiln.scatter_add(input, dim, index, src)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """For each index, an int64 row of zeros with a 1 at that place. With -1 classes, the largest index is read."""
    return _kiln.one_hot(tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes)
