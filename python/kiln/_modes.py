"""Gradients, and the modes of a thread: whether the tape records, and mixed precision."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar, cast, overload

from . import _kiln, _types
from ._arguments import listed
from ._tensor import Tensor
from ._types import DeviceLike, DTypeLike

__all__ = ["autocast", "enable_grad", "grad", "no_grad", "set_grad_enabled"]

Function = TypeVar("Function", bound=Callable[..., Any])


class _Mode:
    """Sets a mode of this thread for a `with` block, or as a decorator for each call of a function."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], value: object) -> None:
        self._read, self._write, self._value = read, write, value
        self._previous: list[object] = []

    def __enter__(self) -> None:
        previous = self._read()
        self._write(self._value)
        self._previous.append(previous)

    def __exit__(self, *exception: object) -> None:
        self._write(self._previous.pop())

    def __call__(self, function: Function) -> Function:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a mode belongs to a thread, so it cannot decorate an async function")

        def call(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _Mode(self._read, self._write, self._value):  # its own, for calls from several threads
                return target(*args, **kwargs)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generator_wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:  # the mode holds while the generator runs, and not between its items
                try:
                    item = call(resume, argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        chosen = generator_wrapper if inspect.isgeneratorfunction(function) else wrapper
        return cast(Function, functools.wraps(function)(chosen))


def _grad_mode(enabled: bool, function: Function | None) -> _Mode | Function:
    mode = _Mode(_kiln.is_grad_enabled, _kiln.set_grad_enabled, enabled)
    return mode if function is None else mode(function)


@overload
def no_grad(function: None = None, /) -> _Mode: ...
@overload
def no_grad(function: Function, /) -> Function: ...
def no_grad(function: Function | None = None, /) -> _Mode | Function:
    """A context manager and decorator under which this thread records nothing on the tape."""
    return _grad_mode(False, function)


@overload
def enable_grad(function: None = None, /) -> _Mode: ...
@overload
def enable_grad(function: Function, /) -> Function: ...
def enable_grad(function: Function | None = None, /) -> _Mode | Function:
    """A context manager and decorator under which this thread records on the tape, even inside `no_grad`."""
    return _grad_mode(True, function)


class set_grad_enabled(_Mode):
    """Switches this thread's recording on or off: for good, or as a context manager or decorator for a while."""

    def __init__(self, mode: bool) -> None:
        super().__init__(_kiln.is_grad_enabled, _kiln.set_grad_enabled, mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._previous:
            super().__enter__()

    def __call__(self, function: Function) -> Function:
        if self._previous:
            self.__exit__()
        return super().__call__(function)


class autocast(_Mode):
    """A context manager and decorator for mixed precision on this thread, on every device.

    Products, convolutions and attention cast their float32 operands to `dtype`, and losses and long sums cast theirs
    to float32. The dtype is bfloat16 or float16, and may come first. `device_type` only picks its default as PyTorch
    does: float16 for "cuda", else bfloat16.
    """

    def __init__(
        self, device_type: DeviceLike | DTypeLike | None = None, dtype: DTypeLike | None = None, enabled: bool = True
    ) -> None:
        kind = str(device_type).partition(":")[0]
        default: DTypeLike = _types.dtype.float16 if kind == "cuda" else _types.dtype.bfloat16
        if device_type is not None and kind not in ("cpu", "cuda", "best"):
            default = cast(DTypeLike, device_type)
        super().__init__(_kiln.autocast_dtype, _kiln.set_autocast_dtype, (dtype or default) if enabled else None)


def grad(
    outputs: Tensor | Iterable[Tensor],
    inputs: Tensor | Iterable[Tensor],
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `outputs`, summed, for each of `inputs`, which need not be leaves. No `Tensor.grad` changes.

    `grad_outputs` may be left out for outputs of one element. With `allow_unused`, an input that no output depends on
    gives None, not an error.
    """
    upstream = [] if grad_outputs is None else listed(grad_outputs)
    return tuple(
        _kiln.grad(listed(outputs), listed(inputs), upstream, retain_graph or False, create_graph, allow_unused)
    )
