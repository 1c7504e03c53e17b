"""Learning rate schedules."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .. import _kiln
from .._arguments import checked_state
from .._tensor import Tensor
from ._optimizers import Optimizer


class Schedule:
    """The factor by which learning rates are multiplied at each step, from step 0.

    One's own is a function of the step, as for PyTorch's LambdaLR. With a length, another can follow it.
    """

    def __init__(self, factor: Callable[[int], float], length: int | None = None) -> None:
        if not callable(factor):
            raise TypeError(f"Schedule: needs a function of the step, but got {type(factor).__name__}")
        self._native = _kiln.own_schedule(factor, length)
        self._functions: tuple[object, ...] = (factor,)  # `_native` only borrows them

    @staticmethod
    def _of(native: _kiln.Schedule, functions: tuple[object, ...] = ()) -> Schedule:
        schedule = object.__new__(Schedule)
        schedule._native, schedule._functions = native, functions
        return schedule

    def __call__(self, step: int) -> float:
        """The factor at a step."""
        return self._native.at(step)

    def then(self, next: Schedule) -> Schedule:
        """This schedule for its length, and then `next` from its own step 0: `warmup(100).then(cosine(900))`."""
        return Schedule._of(self._native.then(next._native), self._functions + next._functions)


class Scheduler:
    """Sets each group's learning rate to its base rate times a schedule's factor, starting at step 0.

    The base rate is the last that you gave the group before this was made: never one that another scheduler set.
    """

    def __init__(self, optimizer: Optimizer, schedule: Schedule | Callable[[int], float]) -> None:
        self.optimizer = optimizer
        own = schedule if isinstance(schedule, Schedule) else Schedule(schedule)
        self._functions = own._functions
        self._native = _kiln.Scheduler(optimizer._native, own._native)

    def step(self) -> None:
        """Sets the rates of the next step, with no wait for a GPU."""
        self._native.step()

    @property
    def step_count(self) -> int:
        """How often `step` was called, counting the runs that this one resumed."""
        return self._native.step_count()

    def get_last_lr(self) -> list[float]:
        """Each group's current rate."""
        return self.optimizer._native.lrs()

    def state_dict(self) -> dict[str, Tensor]:
        """The entries "step" and "base_lrs"."""
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copies the state in, and sets the rates of its step. After an error nothing has changed."""
        self._native.load_state_dict(checked_state("load_state_dict", state_dict))
