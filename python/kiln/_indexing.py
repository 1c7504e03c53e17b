"""`x[key]` and `x[key] = value`, composed of views and `index_select`, so that gradients flow through the first."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np

from . import _kiln
from ._ops.factory import as_tensor, tensor
from ._types import dtype

if TYPE_CHECKING:
    from types import EllipsisType

    from ._tensor import Tensor

    Item: TypeAlias = SupportsIndex | slice | EllipsisType | Tensor | np.ndarray[Any, Any] | Sequence[Any] | None
    Key: TypeAlias = Item | tuple[Item, ...]


class IndexingError(_kiln.Error, IndexError):
    """A key does not fit the tensor."""


def _select(x: Tensor, dim: int, index: int) -> Tensor:
    shape = _kiln.shape(x)
    if not -shape[dim] <= index < shape[dim]:
        raise IndexingError(f"index {index} is out of range for a dimension of size {shape[dim]}")
    return _kiln.select(x, dim, index)


def _slice(x: Tensor, dim: int, item: slice) -> Tensor:
    size = _kiln.shape(x)[dim]
    start, stop, step = item.indices(size)
    if step < 0:
        raise IndexingError(f"a slice's step must be positive, not {step}; kiln.flip reverses")
    return x if stop - start == size and step == 1 else _kiln.slice(x, dim, start, stop, min(step, size + 1))


def _parse(item: Any, x: Tensor) -> Any:
    """None, Ellipsis, a slice, an int, or an int64 or bool tensor on x's device."""
    if item is None or item is ... or type(item) in (int, slice):
        return item
    if isinstance(item, (_kiln.TensorBase, np.ndarray, list, tuple, range)):
        if not isinstance(item, _kiln.TensorBase):
            array = np.asarray(item)
            is_integer = array.dtype.kind in "iu" and array.dtype != np.uint8
            item = tensor(array, dtype="int64" if is_integer or (array.size == 0 and array.dtype != bool) else None)
        if item.dtype not in (dtype.int64, dtype.int32, dtype.bool):
            raise IndexingError(f"an index tensor must be int64, int32 or bool, not {item.dtype.name}")
        return _kiln.to_device(item.long() if item.dtype is dtype.int32 else item, x.device)
    if isinstance(item, bool | np.bool_) or not isinstance(item, SupportsIndex):
        raise TypeError(f"an index must be an int, a slice, None, ..., a list or a tensor, not {type(item).__name__}")
    return operator.index(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, _kiln.TensorBase) and item.dtype is dtype.bool  # type: ignore[attr-defined]


def _width(item: Any) -> int:
    """How many dimensions this part of a key uses up."""
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _wrapped(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Counts negative indices from the end, and leaves those out of range as they are, for the error to name."""
    size = x.shape[dim]
    return _kiln.where(index < -size, index, _kiln.where(index < 0, index + size, index))


def _take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, for an index of any shape."""
    try:
        if index.ndim == 1:
            return _kiln.index_select(x, dim, index)
        taken = _kiln.index_select(x, dim, index.flatten())
    except _kiln.Error as error:
        if " is outside " in str(error):
            raise IndexingError(*error.args) from None
        raise
    return taken.reshape(*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])


def _apply_views(x: Tensor, key: Key, writing: bool) -> tuple[Tensor, dict[int, Tensor]]:
    """Applies the parts of a key that give views, and returns the index tensors that are left, by dimension."""
    items = [_parse(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_width, items))
    if spare < 0:
        raise IndexingError(f"too many indices for a tensor of shape {list(x.shape)}: {x.ndim - spare}")
    if sum(item is ... for item in items) > 1:
        raise IndexingError("a key may have only one ...")

    indices: dict[int, Tensor] = {}
    dim = 0
    for item in items:
        if item is ...:
            dim += spare
        elif item is None:
            x = _kiln.unsqueeze(x, dim)
            dim += 1
        elif type(item) is slice:
            x = _slice(x, dim, item)
            dim += 1
        elif type(item) is int:
            x = _select(x, dim, item)
        elif _is_mask(item):
            if item.shape != x.shape[dim : dim + item.ndim]:
                expected = list(x.shape[dim : dim + item.ndim])
                raise IndexingError(f"the mask is {list(item.shape)} but the dimensions that it covers are {expected}")
            if item.ndim == 0:
                x, item = x.unsqueeze(dim), item.unsqueeze(0)
            for places in item.numpy().nonzero():
                indices[dim] = tensor(places, device=x.device)
                dim += 1
        elif item.ndim == 0:  # it counts as an int, but reading does not need its value on the host
            x = _select(x, dim, int(item)) if writing else _take(x, dim, _wrapped(x, dim, item))
        else:
            indices[dim] = _wrapped(x, dim, item)
            dim += 1
    return x, indices


def _merge(x: Tensor, indices: dict[int, Tensor]) -> tuple[Tensor, Tensor, int, Tensor]:
    """Turns several indices into one: gives a view of x with the indexed dimensions side by side, that with them
    flattened into one, its place, and the index into it. As in NumPy, dimensions that lie apart go to the front."""
    dims = list(indices)
    if len(dims) == 1:
        return x, x, dims[0], indices[dims[0]]
    try:
        functools.reduce(_kiln.broadcast_shapes, (index.shape for index in indices.values()))
    except _kiln.Error:
        shapes = [list(index.shape) for index in indices.values()]
        raise IndexingError(f"index tensors of shapes {shapes} do not broadcast together") from None

    # Each index looks its offset up, since arithmetic would carry one that is out of range into the next dimension.
    offsets = []
    for position, dim in enumerate(dims):
        step = math.prod(x.shape[later] for later in dims[position + 1 :])
        offsets.append(_take(_kiln.arange(0, x.shape[dim], 1, None, x.device) * step, 0, indices[dim]))
    first = dims[0]
    if dims[-1] - first >= len(dims):
        x, first = x.permute(dims + [dim for dim in range(x.ndim) if dim not in indices]), 0
    return x, x.flatten(first, first + len(dims) - 1), first, functools.reduce(_kiln.add, offsets)


def get_item(x: Tensor, key: Key) -> Tensor:
    """Ints, slices, None and ... give a view. Index tensors, lists and masks give a copy."""
    if type(key) is int and _kiln.shape(x):
        return _select(x, 0, key)
    view, indices = _apply_views(x, key, writing=False)
    if indices:
        return _take(*_merge(view, indices)[1:])
    return x.view(x.shape) if view is x else view


def _fitted(value: Tensor, shape: Sequence[int]) -> Tensor:
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value.squeeze(0)
    return value.expand(shape)


def set_item(x: Tensor, key: Key, value: object) -> None:
    """Writes a value, broadcast, into the elements that `x[key]` reads. Of repeated indices the last counts."""
    if isinstance(value, int | float) and _is_mask(key) and key.shape == x.shape:  # type: ignore[union-attr]
        x.copy_(x.masked_fill(_parse(key, x), value))  # needs no read on the host
        return
    view, indices = _apply_views(x, key, writing=True)
    if not indices and isinstance(value, int | float):
        view.fill_(value)
        return
    source = as_tensor(value, x.dtype, x.device)
    if not indices:
        view.copy_(_fitted(source, view.shape))
        return

    # No op scatters, so each place gathers the value that is written to it last, if there is one.
    view, flat, dim, index = _merge(view, indices)
    before, size, after = flat.shape[:dim], flat.shape[dim], flat.shape[dim + 1 :]
    source = _fitted(source, (*before, *index.shape, *after)).reshape(*before, index.numel(), *after)
    places = index.numpy().ravel()
    if (outside := places[(places < 0) | (places >= size)]).size:
        raise IndexingError(f"index {outside[0]} is out of range for a dimension of size {size}")
    if places.size:
        last = np.full(size, -1)
        np.maximum.at(last, places, np.arange(places.size))
        writers = tensor(last, device=x.device)
        is_written = (writers >= 0).view(size, *[1] * len(after))
        view.copy_(_kiln.where(is_written, source.index_select(dim, writers.clamp(0)), flat).reshape(view.shape))
