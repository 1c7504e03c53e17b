"""What the built-in layers share. The build writes their classes in `_generated`, from the headers of <kiln/nn.h>."""

from __future__ import annotations

from typing import Any

from .. import _kiln
from .._tensor import Tensor
from .._types import DeviceLike, DTypeLike
from ._module import Module, Parameter


class BuiltIn(Module):
    """A module that a C++ layer checks, initialises and runs. Its options are attributes that cannot be changed."""

    _kind: str
    _options: dict[str, Any]

    def __init__(
        self, kind: str, device: DeviceLike | None = None, dtype: DTypeLike | None = None, **options: Any
    ) -> None:
        super().__init__()
        vars(self).update(_node=_kiln.make_layer(kind, options), _kind=kind, _options=options)
        parameters = self._node.tensors(True)
        self._objects.update({name: None if x is None else Parameter._adopt(x) for name, x in parameters.items()})
        self._objects.update(self._node.tensors(False))
        vars(self).update({name: value for name, value in options.items() if name not in parameters})
        Module.to(self, device=device, dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_options", ()) and name in vars(self) and vars(self)[name] != value:
            raise AttributeError(f"{self._kind}: {name} is fixed when the layer is made. Make another layer")
        super().__setattr__(name, value)

    def _fresh_node(self) -> _kiln.Node:
        return _kiln.remake_layer(self._kind, self._options)


class Layer(BuiltIn):
    """One from a tensor to a tensor."""

    def forward(self, input: Tensor) -> Tensor:
        """The layer's result."""
        if not isinstance(input, Tensor):
            raise TypeError(f"{self._kind}: needs a Tensor but got {type(input).__name__}")
        return self._node.forward(input)


class Identity(Module):
    """Returns its input. It keeps the place of a layer that is left out, whose arguments it takes and ignores."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        """The input."""
        return input
