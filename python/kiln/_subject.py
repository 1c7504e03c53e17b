"""A Python function and its arguments, as the checks take them: from a list of kiln's tensors to another."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from . import _kiln
from ._nested import leaves, tensors_in, with_leaves
from ._tensor import Tensor
from .nn import Module

Tensors: TypeAlias = list[Tensor | None]
OnLists: TypeAlias = Callable[[Tensors], Tensors]


def _parameter_names(function: Any) -> list[str]:
    """Those of a plain function, of a module's or a Function's `forward`, or of a PyTorch custom op's definition."""
    if getattr(function, "__name__", "") == "apply":
        function = getattr(function, "__self__", function)
    try:
        parameters = inspect.signature(getattr(function, "_init_fn", getattr(function, "forward", function))).parameters
    except (TypeError, ValueError):  # it is written in C
        return []
    positional = [p.name for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [name for name in positional if name != "ctx"]


class Subject:
    """A function of kiln's tensors. A list of tensors counts as so many inputs; any other argument as one."""

    is_foreign = False
    tensor_type: type = Tensor

    def __init__(self, caller: str, function: Any, given: list[Any], module: Any, names: Sequence[str]) -> None:
        self.caller, self.function, self.given, self.module = caller, function, given, module
        known = [*names, *_parameter_names(function)[len(names) :]]
        self.values: list[Any] = []
        self.names: list[str] = []
        self.owners: list[tuple[int, str]] = []
        self._is_nested = [bool(tensors_in(argument, self.tensor_type)) for argument in given]
        for place, argument in enumerate(given):
            name = known[place] if place < len(known) else f"input {place}"
            for path, value in leaves(argument, name) if self._is_nested[place] else [(name, argument)]:
                self.names.append(path)
                self.values.append(value)
                self.owners.append((place, name))

    def call(self, function: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
        """Calls it with these in place of `self.values`, and lists what it returns."""
        new = iter(values)
        pairs = zip(self.given, self._is_nested, strict=True)
        result = function(*[with_leaves(old, new) if is_nested else next(new) for old, is_nested in pairs])
        outputs = [output for _, output in leaves(result)]
        for output in outputs:
            if output is not None and not isinstance(output, self.tensor_type):
                raise TypeError(f"{self.caller}: the function must return tensors, not {type(output).__name__}")
        return outputs

    def on_lists(self, function: Callable[..., Any]) -> OnLists:
        owners = () if self.module is None else self.module.modules()
        buffers = [(owner, *entry) for owner in owners for entry in owner._node.tensors(False).items()]

        def call(tensors: Tensors) -> Tensors:
            try:
                return self.call(
                    function, (old if x is None else x for x, old in zip(tensors, self.values, strict=True))
                )
            finally:
                for owner, name, buffer in buffers:  # a forward may assign to them
                    setattr(owner, name, buffer)

        return call

    def tensors(self) -> Tensors:
        return [value if isinstance(value, Tensor) else None for value in self.values]

    def arguments(self, reference: Callable[..., Any] | None) -> tuple[OnLists, Tensors, OnLists | None, _kiln.Mirror]:
        """The first ones of the extension's checks."""
        module = self.module if isinstance(self.module, Module) else Module()
        other = None if reference is None else self.on_lists(reference)
        return self.on_lists(self.function), self.tensors(), other, module._mirror()

    def dtype(self, dtype: Any) -> Any:
        return dtype

    def tracked_elements(self) -> int:
        return sum(x.numel() for x in self.tensors() if x is not None and x.requires_grad)

    def has_foreign_draws(self) -> bool:
        return False

    def fixed_sizes(self) -> list[int]:
        """Sizes that are also given as numbers, as in `kernel(x, n)`, cannot change alone."""
        return [value for _, value in leaves(self.given) if type(value) is int and 1 < value < 2**62]

    def places_of(self, arguments: Iterable[int | str]) -> list[int]:
        places = []
        for argument in [arguments] if isinstance(arguments, str) else arguments:
            found = [i for i, owner in enumerate(self.owners) if argument in owner]
            if not found:
                names = ", ".join(dict.fromkeys(name for _, name in self.owners))
                raise ValueError(f"{self.caller}: mutates_args has {argument!r}, but the inputs are {names}")
            places += found
        return places


@contextlib.contextmanager
def subject_of(caller: str, function: Any, inputs: Any, module: Any, names: Sequence[str]) -> Iterator[Subject]:
    """The subject for the library whose tensors these are. PyTorch is used only if the caller has imported it."""
    torch = sys.modules.get("torch")
    foreign = () if torch is None else (torch.Tensor, torch.nn.Module)
    given = [inputs] if isinstance(inputs, (Tensor, *foreign)) else list(inputs)
    if module is None and isinstance(function, (Module, *foreign)):
        module = function
    things = [module, *(value for _, value in leaves(given))]
    if not any(isinstance(thing, foreign) for thing in things):
        yield Subject(caller, function, given, module, names)
        return
    if any(isinstance(thing, (Tensor, Module)) for thing in things):
        raise TypeError(f"{caller}: the inputs and the module must all be kiln's, or all PyTorch's")
    from . import _pytorch

    subject = _pytorch.TorchSubject(caller, function, given, module, names)
    with subject.checking():
        yield subject
