"""Ops by name, and loading one's own."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from . import _kiln
from ._tensor import Tensor
from ._types import Path, encoded

Input: TypeAlias = Tensor | float | None
Arguments: TypeAlias = tuple[Sequence[Input], list[tuple[str, float]]]


class Op:
    """A registered op, built in or loaded. `Op(name)` finds it, and is an error if there is none."""

    def __init__(self, name: str) -> None:
        self.name = _kiln.find_op(name)

    def __call__(self, /, *inputs: Input, **attrs: float) -> Any:
        """Runs the op, and returns its output, or a tuple unless there is exactly one.

        None leaves an optional input out, and an elementwise op also takes numbers. Keywords give the attributes that
        the op's C++ names with `name_attrs`; the others keep their defaults.
        """
        outputs = _kiln.call_op(self.name, arguments_of(self.name, inputs, attrs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def __repr__(self) -> str:
        return f"kiln.Op({self.name!r})"


def all_ops() -> list[Op]:
    """Every op, by name."""
    return [Op(name) for name in _kiln.all_ops()]


def load_library(path: Path) -> dict[str, Op]:
    """Loads a shared library that is linked to this libkiln, and returns the ops that it defines.

    It stays loaded, and loading it again gives the same result. If an op or kernel is refused, as when its name is
    taken, the error lists them and none is registered. Load before other threads use ops.
    """
    return {name: Op(name) for name in _kiln.load_library(encoded(path))}


def arguments_of(op: str, inputs: Sequence[Input], attrs: Mapping[str, float]) -> Arguments:
    """A call's arguments as the extension takes them; a TypeError that names one of the wrong type."""
    for index, value in enumerate(inputs):
        if value is not None and not isinstance(value, (Tensor, numbers.Real)):
            raise TypeError(f"{op}: input {index} cannot be a {type(value).__name__}")
    for name, value in attrs.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{op}: the attribute {name} must be a number or a bool, but is {value!r}")
    return inputs, list(attrs.items())
