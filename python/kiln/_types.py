"""Dtypes, devices, paths, and the names that annotations use."""

from __future__ import annotations

import enum
import functools
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _kiln


class dtype(enum.Enum):
    """The type of a tensor's elements. Wherever one is asked for, its name or a NumPy dtype will do."""

    float64 = "f64"
    float32 = "f32"
    float16 = "f16"
    bfloat16 = "bf16"
    int64 = "i64"
    int32 = "i32"
    uint8 = "u8"
    bool = "bool"

    @classmethod
    def _missing_(cls, value: object) -> dtype:
        given: Any = {float: "float64", int: "int64"}.get(value, value) if isinstance(value, type) else value
        name = given if isinstance(given, str) else np.dtype(given).name
        if name not in cls.__members__:
            raise TypeError(f"kiln has no dtype {name!r}, only {', '.join(cls.__members__)}")
        return cls[name]

    @property
    def is_floating_point(self) -> _Bool:
        """Whether this is float64, float32, float16 or bfloat16."""
        return "float" in self.name

    @property
    def itemsize(self) -> int:
        """Bytes in one element."""
        return _kiln.size_of(self)

    def __repr__(self) -> str:
        return f"kiln.{self.name}"

    __str__ = __repr__


class device:
    """Where a tensor lives: "cpu", "cuda", "cuda:N", or "best" for the first GPU if there is one.

    Wherever a device is asked for, such a string will do. Naming a GPU that is not there is an error.
    """

    __slots__ = ("_name",)

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        self._name = _full_name(str(type) if index is None else f"{type}:{index}")

    @property
    def type(self) -> str:
        """Either "cpu" or "cuda"."""
        return self._name.partition(":")[0]

    @property
    def index(self) -> int | None:
        """The GPU's number, or None for the CPU."""
        return None if self._name == "cpu" else int(self._name.partition(":")[2])

    def hardware_name(self) -> str:
        """The hardware's own name, such as "NVIDIA H100 80GB HBM3"."""
        return _kiln.hardware_name(self)

    def compute_capability(self) -> int:
        """A GPU's generation, such as 75 for a T4 and 90 for an H100; 0 for the CPU."""
        return _kiln.compute_capability(self)

    def __eq__(self, other: object) -> bool:
        return self._name == other._name if isinstance(other, device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"kiln.device({self._name!r})"


@functools.cache
def _full_name(name: str) -> str:
    return _kiln.device_name(name)


_Bool: TypeAlias = bool
DTypeLike: TypeAlias = dtype | str | type | np.dtype[Any]
DeviceLike: TypeAlias = device | str
Path: TypeAlias = str | os.PathLike[str]
Ints: TypeAlias = int | Sequence[int]
"""A shape, some dimensions, or a size along height and width."""


_DTYPE_NAMES = {name for member in dtype for name in (member.name, member.value)}


def destination(
    targets: tuple[Any, ...], to_device: DeviceLike | None, to_dtype: DTypeLike | None
) -> tuple[DeviceLike | None, DTypeLike | None]:
    """The device and dtype that a call of `to` asks for: by keyword, or by targets that are those or a tensor."""
    for target in targets:
        if isinstance(target, _kiln.TensorBase):
            like: Any = target
            to_device, to_dtype = like.device, like.dtype
        elif isinstance(target, device) or (isinstance(target, str) and target not in _DTYPE_NAMES):
            to_device = target
        elif target is not None:
            to_dtype = target
    return to_device, to_dtype


def encoded(path: Path) -> bytes:
    """The name's bytes. A NUL, at which the system would cut it short, is an error."""
    name = os.fsencode(path)
    if b"\0" in name:
        raise ValueError(f"a path cannot hold a NUL, but got {path!r}")
    return name


def gpu(which: DeviceLike | int | None) -> DeviceLike:
    """The device that a call of `cuda` asks for."""
    return "cuda" if which is None else which if isinstance(which, (device, str)) else f"cuda:{which}"


def unpack(arguments: tuple[Any, ...]) -> Sequence[int]:
    """The numbers of a call like `f(2, 3)` or `f((2, 3))`."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], (tuple, list, range)) else arguments
