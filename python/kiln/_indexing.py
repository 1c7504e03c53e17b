"""`x[key]` and `x[key] = value`. The extension reads a key, and asks here about the parts that C++ has no type for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias

import numpy as np

from . import _kiln
from ._ops.factory import tensor

if TYPE_CHECKING:
    from types import EllipsisType

    from ._tensor import Tensor

    Item: TypeAlias = SupportsIndex | slice | EllipsisType | Tensor | np.ndarray[Any, Any] | Sequence[Any] | None
    Key: TypeAlias = Item | tuple[Item, ...]


def _converted(item: object) -> Tensor | int:
    if isinstance(item, (np.ndarray, list, tuple, range)):
        array = np.asarray(item)
        is_integer = array.dtype.kind in "iu" and array.dtype != np.uint8
        if not is_integer and array.size and array.dtype.kind in "fu":
            raise _kiln.IndexingError(f"an index array must hold integers or bools, not {array.dtype.name}")
        return tensor(array, dtype="int64" if is_integer or (array.size == 0 and array.dtype != bool) else None)
    if isinstance(item, bool | np.bool_) or not isinstance(item, SupportsIndex):
        raise TypeError(f"an index must be an int, a slice, None, ..., a list or a tensor, not {type(item).__name__}")
    return operator.index(item)


def get_item(x: Tensor, key: Key) -> Tensor:
    """Ints, slices, None and ... give a view. Index tensors, lists and masks give a copy."""
    return _kiln.get_item(x, key, _converted)


def set_item(x: Tensor, key: Key, value: object) -> None:
    """Writes a value, broadcast, into the elements that `x[key]` reads. Of repeated indices the last counts."""
    if not isinstance(value, (int, float, _kiln.TensorBase)):
        value = tensor(value, dtype=x.dtype, device=x.device)
    _kiln.set_item(x, key, _converted, value)
