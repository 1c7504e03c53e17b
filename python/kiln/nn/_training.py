"""Activation checkpointing, and the moving average of weights."""

from collections.abc import Callable
from typing import Any, TypeVar

from .. import _kiln
from .._nested import tensors_in
from .._tensor import Tensor
from ._module import Module

R = TypeVar("R")


def checkpoint(function: Callable[..., R], /, *args: Any, use_reentrant: bool | None = None, **kwargs: Any) -> R:
    """Gives `function(*args, **kwargs)`, but frees what the tape would keep of it, and runs it again in backward.

    It returns tensors, or tuples, lists or dicts of them. The second run has the same random draws and `autocast`, and
    leaves batch norm's running statistics alone. `use_reentrant` changes nothing.
    """
    given = [*args, *kwargs.values()]
    count, names = len(args), list(kwargs)
    others = {place: value for place, value in enumerate(given) if not isinstance(value, Tensor)}
    results: list[R] | None = []

    def run(tensors: list[Tensor]) -> list[Tensor]:
        rest = iter(tensors)
        values = [others[place] if place in others else next(rest) for place in range(count + len(names))]
        result = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
        if results is not None:
            results.append(result)
        return tensors_in(result)

    _kiln.run_checkpointed(run, [value for value in given if isinstance(value, Tensor)])
    assert results is not None
    first, results = results[0], None  # the tape holds `run`, so that must not hold a result
    return first


def is_recomputing() -> bool:
    """Whether this thread is in the second run of a `checkpoint`, in which a module must not update a buffer again."""
    return _kiln.is_recomputing()


def update_moving_average(average: Module, model: Module, decay: float) -> None:
    """Sets each parameter of `average`, a deep copy of `model`, to decay * itself + (1 - decay) * the model's.

    It copies the buffers. The average's parameters must be float32 or float64.
    """
    _kiln.update_moving_average(average._mirror(), model._mirror(), decay)
