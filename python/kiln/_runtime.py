"""The functions on the state of the process that the build does not write from the headers."""

from __future__ import annotations

import functools
import operator
from pathlib import Path

from . import _kiln
from ._ops.functions import RandomState
from ._types import DTypeLike, Ints, dtype

__all__ = [
    "broadcast_shapes", "cmake_prefix_path", "get_num_threads", "manual_seed", "promote_types", "set_random_state",
]  # fmt: skip


def manual_seed(seed: int) -> None:
    """Starts the process's random sequence again from `seed`. Before any call the seed is 0."""
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise _kiln.Error(f"manual_seed: the seed must fit 64 bits, but is {seed}")
    _kiln.manual_seed(seed % 2**64)


def set_random_state(state: RandomState) -> None:
    """Returns to a place in the random sequence."""
    _kiln.set_random_state(*state)


def get_num_threads() -> int:
    """The number of threads that CPU kernels use. Results repeat bit for bit at a given number."""
    return _kiln.num_threads()


def promote_types(type1: DTypeLike, type2: DTypeLike) -> dtype:
    """The dtype that two tensors of these dtypes give together."""
    return _kiln.promote_types(type1, type2)


def broadcast_shapes(*shapes: Ints) -> tuple[int, ...]:
    """The shape that these broadcast to; an error if there is none."""
    return functools.reduce(_kiln.broadcast_shapes, shapes, ())


def cmake_prefix_path() -> str:
    """The value for CMAKE_PREFIX_PATH with which `find_package(kiln)` finds the library that this module uses."""
    package = Path(__file__).resolve().parent
    if not (package / "lib" / "cmake" / "kiln").is_dir():
        raise _kiln.Error(f"cmake_prefix_path: only a package that pip installed holds kiln's headers, not {package}")
    return str(package)
