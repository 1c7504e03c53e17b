"""The DLPack protocol, by which array libraries share memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import _kiln, _types

if TYPE_CHECKING:
    from ._tensor import Tensor

# The protocol's own numbers for CUDA streams. It forbids 0, the default stream's handle, as ambiguous.
_UNORDERED, _DEFAULT_STREAM = -1, 1


@contextlib.contextmanager
def _as_buffer_error() -> Iterator[None]:
    try:
        yield
    except _kiln.OutOfMemory:
        raise
    except _kiln.Error as error:
        raise BufferError(str(error)) from None


def _handle_of(stream: int | None, device: _types.device) -> int | None:
    """The cudaStream_t that must wait for kiln's work, if any must."""
    if stream is not None and not isinstance(stream, int):
        raise TypeError(f"stream must be an int or None, not {type(stream).__name__}")
    if stream == _UNORDERED:
        return None
    if stream is None:
        return 0
    if device.type == "cpu":
        raise ValueError(f"the CPU has no streams, so stream must be None, not {stream}")
    if stream <= 0:
        raise ValueError(f"stream must be None, -1, 1, 2 or a cudaStream_t, not {stream}")
    return 0 if stream == _DEFAULT_STREAM else stream


def _moved(tensor: Tensor, device: _types.device, copy: bool | None) -> Tensor:
    if copy is False and device != _kiln.device_of(tensor):
        raise BufferError(f"a copy is ruled out, but the array is on {_kiln.device_of(tensor)}, not {device}")
    return _kiln.to_device(tensor, device)


def dlpack_device(self: Tensor) -> tuple[int, int]:
    """DLPack's device type, 1 for the CPU or 2 for CUDA, and the device's number."""
    return _kiln.dlpack_device(_kiln.device_of(self))


def to_dlpack(
    self: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """A capsule for another library's `from_dlpack`. A tensor that requires a gradient must be detached first.

    `stream`, the consumer's, is made to wait for kiln's work: None or 1 is the default one, 2 the per-thread one, and
    -1 none. The memory is shared, unless `copy` is true or `dl_device` is another device.
    """
    with _as_buffer_error():
        device = _kiln.device_of(self) if dl_device is None else _kiln.device_from_dlpack(*map(int, dl_device))
        handle = _handle_of(stream, device)
        tensor = _moved(self, device, copy)
        if copy and tensor is self:
            tensor = _kiln.clone(self)
        is_versioned = max_version is not None and max_version[0] >= 1
        return _kiln.to_capsule(tensor, handle, is_versioned, tensor is not self)


def _capsule_of(array: Any) -> object:
    device = _kiln.device_from_dlpack(*map(int, array.__dlpack_device__()))
    stream = {"stream": _kiln.current_stream(device) or _DEFAULT_STREAM} if device.type == "cuda" else {}
    try:
        return array.__dlpack__(**stream, max_version=_kiln.dlpack_version)
    except TypeError:  # a producer from before version 1
        return array.__dlpack__(**stream)


def from_dlpack(x: object, /, *, device: _types.DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor that shares the memory of an array of NumPy, PyTorch or any library with `__dlpack__`, or of a capsule.

    It is a copy if `copy` is true, if `device` is another, or if the array is read-only, misaligned or reversed.
    With `copy=False` those raise BufferError, as does a dtype or device that kiln lacks. On a GPU, kiln's later work
    waits for what the other library has queued.
    """
    with _as_buffer_error():
        tensor = _kiln.from_capsule(_capsule_of(x) if hasattr(x, "__dlpack__") else x, copy)
        if tensor is None:
            raise TypeError(f"from_dlpack needs an array with __dlpack__, or an unused capsule, not {type(x).__name__}")
        return tensor if device is None else _moved(tensor, _types.device(device), copy)


def from_numpy(ndarray: object) -> Tensor:
    """`from_dlpack`, by PyTorch's name for it: a tensor that shares a NumPy array's memory."""
    return from_dlpack(ndarray)
