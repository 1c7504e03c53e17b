"""Sequential and ModuleList."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, overload

from ._module import Module

L = TypeVar("L", bound="_Listed")


class _Listed(Module):
    """Children in a row, named "0", "1" and so on."""

    def _checked(self, module: Any) -> Module:
        if not isinstance(module, Module):
            raise TypeError(f"{type(self).__name__}: needs modules, but got {type(module).__name__}")
        return module

    def append(self: L, module: Module | Callable[..., Any]) -> L:
        """Adds a last module."""
        number = len(self._modules)
        while str(number) in self._modules:
            number += 1
        self.add_module(str(number), self._checked(module))
        return self

    def extend(self: L, modules: Iterable[Module | Callable[..., Any]]) -> L:
        """Appends each."""
        for module in list(modules):
            self.append(module)
        return self

    def _name_at(self, index: int) -> str:
        if not -len(self) <= index < len(self):
            raise IndexError(f"{type(self).__name__}: there is no module {index} among {len(self)}")
        return list(self._modules)[index]

    def __len__(self) -> int:
        self._node.watch()
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        self._node.watch()
        return iter([module for module in self._modules.values() if module is not None])

    @overload
    def __getitem__(self, index: int) -> Module: ...
    @overload
    def __getitem__(self, index: slice) -> _Listed: ...
    def __getitem__(self, index: int | slice) -> Module | None:
        if not isinstance(index, slice):
            return self._modules[self._name_at(index)]
        self._node.watch()
        part = Sequential() if isinstance(self, Sequential) else ModuleList()
        part._modules.update(list(self._modules.items())[index])  # they keep their names and paths
        return part

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), self._checked(module))


class ModuleList(_Listed):
    """Holds modules in a list, for their owner to call."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class Sequential(_Listed):
    """Runs layers one after another: modules, or any other callables. One mapping gives them names."""

    def __init__(self, *layers: Module | Callable[..., Any] | Mapping[str, Module]) -> None:
        super().__init__()
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            for name, layer in layers[0].items():
                self.add_module(name, self._checked(layer))
        else:
            self.extend(map(self._checked, layers))

    def _checked(self, module: Any) -> Module:
        return (
            _Function(module)
            if callable(module) and not isinstance(module, (Module, type))
            else super()._checked(module)
        )

    def forward(self, input: Any) -> Any:
        """The last layer's result."""
        for layer in self:
            input = layer(input)
        return input


class _Function(Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function

    def __repr__(self) -> str:
        return getattr(self.forward, "__name__", None) or repr(self.forward)
