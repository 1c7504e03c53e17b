"""The state of the process: the random sequence, threads, devices and memory."""

from __future__ import annotations

import functools
import operator
from pathlib import Path
from typing import NamedTuple

from . import _kiln
from ._types import DeviceLike, DTypeLike, Ints, dtype

__all__ = [
    "MemoryStats", "RandomState", "allow_tf32", "broadcast_shapes", "cmake_prefix_path", "cuda_device_count",
    "empty_cache", "get_num_threads", "manual_seed", "memory_stats", "promote_types", "random_state",
    "reset_peak_memory", "set_allow_tf32", "set_memory_limit", "set_num_threads", "set_random_state", "synchronize",
]  # fmt: skip


class RandomState(NamedTuple):
    """A place in the random sequence. Each random op takes one draw, whatever its size and device."""

    seed: int
    draw: int


class MemoryStats(NamedTuple):
    """What one caching allocator holds, in use or cached, and how often it has gone to the system."""

    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    raw_allocations: int
    raw_frees: int


def manual_seed(seed: int) -> None:
    """Starts the process's random sequence again from `seed`. Before any call the seed is 0."""
    seed = operator.index(seed)
    if not -(2**63) <= seed < 2**64:
        raise _kiln.Error(f"manual_seed: the seed must fit 64 bits, but is {seed}")
    _kiln.manual_seed(seed % 2**64)


def random_state() -> RandomState:
    """The place in the random sequence, with no wait for a GPU."""
    return RandomState(*_kiln.random_state())


def set_random_state(state: RandomState) -> None:
    """Returns to a place in the random sequence."""
    _kiln.set_random_state(*state)


def get_num_threads() -> int:
    """The number of threads that CPU kernels use. Results repeat bit for bit at a given number."""
    return _kiln.num_threads()


def set_num_threads(count: int) -> None:
    """Sets the number of threads that CPU kernels use."""
    _kiln.set_num_threads(count)


def allow_tf32() -> bool:
    """Whether float32 matrix products and wide convolutions on a GPU may round their inputs to TF32."""
    return _kiln.allow_tf32()


def set_allow_tf32(allow: bool) -> None:
    """Allows TF32, as is the default, or forbids it."""
    _kiln.set_allow_tf32(allow)


def cuda_device_count() -> int:
    """The number of usable GPUs: 0 without a GPU, a driver, or CUDA in the build."""
    return _kiln.cuda_device_count()


def synchronize() -> None:
    """Waits for all work on every GPU in use, then raises any error that a kernel recorded."""
    _kiln.synchronize()


def memory_stats(device: DeviceLike) -> MemoryStats:
    """Statistics for the tensors on a device."""
    return MemoryStats(*_kiln.memory_stats(device))


def reset_peak_memory(device: DeviceLike) -> None:
    """Starts both peaks again from the present values."""
    _kiln.reset_peak_memory(device)


def set_memory_limit(device: DeviceLike, bytes: int | None) -> None:
    """Caps the reserved bytes on a device; a request past the cap raises `OutOfMemory`. None lifts it."""
    _kiln.set_memory_limit(device, bytes)


def empty_cache() -> None:
    """Gives all cached, unused memory back to the system."""
    _kiln.empty_cache()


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
