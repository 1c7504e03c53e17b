"""The factories whose Python form differs from their declaration in C++, and what generated functions share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _kiln, _types
from .._types import DeviceLike, DTypeLike, Ints

if TYPE_CHECKING:
    from .._tensor import Tensor

# By NumPy's kind and size, which do not depend on the byte order.
_DTYPES = {
    (np.dtype(each.name).kind, np.dtype(each.name).itemsize): each for each in _types.dtype if each.name != "bfloat16"
}


def _leaf(result: Tensor, requires_grad: bool) -> Tensor:
    return _kiln.set_requires_grad(result, requires_grad) if requires_grad else result


def _cast(input: Tensor, dtype: DTypeLike | None) -> Tensor:
    return input if dtype is None else _kiln.to_dtype(input, dtype)


def _check_range(integers: np.ndarray[Any, Any], dtype: _types.dtype) -> None:
    if integers.size and "int" in dtype.name:
        limits = np.iinfo(dtype.name)
        for value in (int(integers.min()), int(integers.max())):
            if not limits.min <= value <= limits.max:
                raise _kiln.Error(f"tensor: {value} does not fit {dtype.name}")


def _shape(sizes: tuple[Ints, ...], size: Ints | None) -> Ints:
    if bool(sizes) == (size is not None):
        raise TypeError("give the size once: as numbers, as a sequence, or as size=; that of a scalar is ()")
    return _types.unpack(sizes) if size is None else size


def _holds_plain_numbers(data: object) -> bool:
    """Whether `data` is not, and does not begin with, something that has a float64 dtype of its own."""
    if not isinstance(data, (list, tuple, range)):
        return type(data) is float
    while isinstance(data, (list, tuple, range)) and data:
        data = data[0]
    return not str(getattr(data, "dtype", "")).endswith("float64")


def tensor(
    data: object, requires_grad: bool = False, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A copy of an array, a tensor, a number or nested lists of numbers, with no history.

    An array or a tensor keeps its dtype. Python's floats give float32, and its ints int64.
    """
    if isinstance(data, _kiln.TensorBase):
        source: Any = data
        return _leaf(source.detach().to(device, dtype, copy=True), requires_grad)
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"tensor: the data must be real numbers that fit 64 bits, but NumPy reads them as {array.dtype}"
        )
    stored = _DTYPES.get((array.dtype.kind, array.itemsize))
    if dtype is not None and array.dtype.kind in "iu" and (stored is None or array is not data):
        _check_range(array, _types.dtype(dtype))  # an array of one of kiln's dtypes converts as `Tensor.to` does
    if stored is None:
        if dtype is None:
            raise TypeError(
                f"tensor: kiln has no dtype {array.dtype.name}; name one to convert to, as in dtype='int64'"
            )
        is_real = _types.dtype(dtype).is_floating_point or array.dtype.kind == "f"
        stored = _types.dtype.float64 if is_real else _types.dtype.int64
    if dtype is None:
        dtype = _types.dtype.float32 if stored is _types.dtype.float64 and _holds_plain_numbers(data) else stored
    if array.dtype.kind == "b":
        array = array.view(np.uint8) != 0  # NumPy lets any byte stand for true
    array = np.asarray(array, stored.name, order="C")
    if not array.flags.aligned:
        array = array.copy()
    return _leaf(
        _kiln.from_buffer(array, array.shape, stored, dtype, "cpu" if device is None else device), requires_grad
    )


def as_tensor(data: object, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor as it is, or converted with its history; anything else as `tensor` gives it."""
    source: Any = data
    result: Tensor = source if isinstance(data, _kiln.TensorBase) else tensor(data, dtype=dtype, device=device)
    return result.to(device, dtype)


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """start, start + step, ... up to, and without, `end`. One number alone is the end. Integers give int64."""
    if end is None:
        start, end = 0, start
    return _leaf(_kiln.arange(start, end, step, dtype, device), requires_grad)


def randint(
    low: int = 0,
    high: Ints | None = None,
    size: Ints | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform int64 numbers in [low, high), as `randint(high, size)` or `randint(low, high, size)`."""
    if size is None and isinstance(high, Sequence):
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if size is None or isinstance(high, Sequence):
        raise TypeError("randint takes (high, size) or (low, high, size), where the size is a sequence")
    return _leaf(_kiln.randint(low, high, size, dtype, device), requires_grad)
