"""What the optimizers share. The build writes their classes in `_generated`, from the headers of <kiln/optim.h>."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from .. import _kiln
from .._arguments import checked_state, listed
from .._tensor import Tensor

Params: TypeAlias = Iterable[Tensor] | Iterable[Mapping[str, Any]]


class ParamGroup(Mapping[str, Any]):
    """A group's "params" and options. Only "lr" can be changed; compiled steps see that too."""

    def __init__(self, native: _kiln.Optimizer, index: int, entries: dict[str, Any]) -> None:
        self._native, self._index, self._entries = native, index, entries

    def __getitem__(self, key: str) -> Any:
        return self._native.lrs()[self._index] if key == "lr" else self._entries[key]

    def __setitem__(self, key: str, value: float) -> None:
        if key != "lr":
            raise TypeError(f"only a group's 'lr' can be changed, not its {key!r}")
        self._native.set_group_lr(self._index, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr({**self, "params": f"<{len(self['params'])} tensors>"})


class Optimizer:
    """What the optimizers share. For one of your own, pass the names of its `state` here, and define `update`.

    `params` holds tensors, or groups: dicts of "params" and of the options in which they differ from the optimizer's.
    A 16-bit parameter has a master copy in float32, in which steps that are too small for 16 bits add up.
    """

    _kind: str
    _native: _kiln.Optimizer

    def __init__(self, params: Params, defaults: Mapping[str, Any], state: Sequence[str] = ()) -> None:
        if not hasattr(self, "_kind"):
            self._kind = type(self).__name__
            if type(self).update is Optimizer.update or "lr" not in defaults:
                raise TypeError(f"{self._kind}: an optimizer of your own needs a method `update`, and a default 'lr'")
            if isinstance(state, str):
                raise TypeError(f"{self._kind}: state must list names, as in [{state!r}]")
            self._state_names = tuple(state)
            self._native = _kiln.PythonOptimizer(self._kind, _rule_of(weakref.ref(self)))
        self._defaults = dict(defaults)
        self._groups: list[ParamGroup] = []
        if isinstance(params, (Tensor, set)):
            got = type(params).__name__
            raise TypeError(f"{self._kind}: params must list tensors or groups in order, but is a {got}")
        given = list(params)
        if not given:
            raise ValueError(f"{self._kind}: got no parameters")
        groups: Any = given if isinstance(given[0], Mapping) else [{"params": given}]
        for group in groups:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds a group, whose parameters are in no other. Compiled steps are traced again."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise TypeError(f"{self._kind}: a group must be a dict with 'params'")
        unknown = [key for key in param_group if key not in ("params", "name", *self._defaults)]
        if unknown:
            raise TypeError(f"{self._kind}: a group has no option {unknown[0]!r}, only {', '.join(self._defaults)}")
        params = tuple(listed(param_group["params"]))
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise TypeError(f"{self._kind}: parameter {index} is a {type(param).__name__}, not a Tensor")
        entries = {**self._defaults, **param_group, "params": params}
        self._add_native_group(params, entries)
        self._groups.append(ParamGroup(self._native, len(self._groups), entries))

    def _add_native_group(self, params: Sequence[Tensor], entries: dict[str, Any]) -> None:
        native = getattr(self, "_native", None)
        if isinstance(native, _kiln.PythonOptimizer):
            native.add_group(params, entries["lr"], self._state_names)
        else:
            self._native = _kiln.add_group(native, self._kind, params, entries)

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor | None:
        """The rule of an optimizer of your own, which `step` calls under no_grad for each parameter with a gradient.

        Return the parameter's new value, or write `param` in place. `state` has a tensor in the parameter's shape for
        each name, zeros at first, to replace or to write in place. `state["step"]` counts from 1, and it and
        `group["lr"]` are scalar tensors. The rule need not count steps, nor care whether the step is skipped.
        """
        raise NotImplementedError(f"{self._kind} has its rule in C++")

    @property
    def param_groups(self) -> Sequence[ParamGroup]:
        """The groups, in order."""
        return tuple(self._groups)

    def step(self) -> None:
        """Updates each parameter that has a gradient. The others, and their state, stay as they are."""
        self._native.step()

    def step_unless(self, skip: Tensor) -> None:
        """The same, but changes nothing if `skip`, a bool scalar on the parameters' device, is true. Does not wait."""
        self._native.step_unless(skip)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or without `set_to_none` fills them with zeros."""
        if set_to_none:
            self._native.zero_grad()
            return
        for parameter in self._native.parameters():
            if (gradient := parameter.grad) is not None:
                gradient.detach().fill_(0)

    def lr(self, group: int = 0) -> float:
        """A group's learning rate."""
        return self._native.lrs()[group]

    def set_lr(self, lr: float) -> None:
        """Gives all groups this rate in later steps, compiled ones too."""
        self._native.set_lrs([lr] * len(self._groups))

    def state_dict(self) -> dict[str, Tensor]:
        """Flat, for `kiln.io.save`: "param_groups.0.lr", "state.0.step", "state.0.exp_avg" and so on.

        The numbers count through the parameters, as in PyTorch. A `Checkpoint` uses the model's names.
        """
        return self._native.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Copies the state in, in place, so that compiled steps stay valid. After an error nothing has changed."""
        self._native.load_state_dict(checked_state("load_state_dict", state_dict))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._groups})"


def _rule_of(owner: weakref.ref[Optimizer]) -> Callable[..., list[Tensor]]:
    """`update`, as the extension calls it. The reference is weak, since the garbage collector cannot see into C++."""

    def rule(index: int, param: Tensor, grad: Tensor, lr: Tensor, step: Tensor, held: list[Tensor]) -> list[Tensor]:
        optimizer = owner()
        assert optimizer is not None  # only its own `step`, or a scaler's that is given it, gets here
        names = optimizer._state_names
        state = dict(zip(names, held, strict=True), step=step)
        value = optimizer.update(param, grad, state, {**optimizer._groups[index], "lr": lr})
        if state.keys() != {*names, "step"}:
            raise TypeError(f"{optimizer._kind}: `update` left the state {list(state)}, but declared {list(names)}")
        results = [param if value is None else value, *(state[name] for name in names)]
        for name, result in zip(("parameter", *names), results, strict=True):
            if not isinstance(result, Tensor):
                raise TypeError(f"{optimizer._kind}: `update` gave a {type(result).__name__} as the new {name}")
        return results

    return rule
