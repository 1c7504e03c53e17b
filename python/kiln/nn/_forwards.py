"""The calls of the built-in layers that take or give more than a tensor. The class NAME derives from NAMEForward."""

from __future__ import annotations

from collections.abc import Sequence

from .._ops.factory import as_tensor
from .._tensor import Tensor
from ._layer import BuiltIn

Lengths = Tensor | Sequence[int] | None


def _pair(kind: str, hx: tuple[Tensor, Tensor] | None) -> list[Tensor | None]:
    if isinstance(hx, Tensor):
        raise TypeError(f"{kind}: the state must be a pair (h, c), but is one tensor")
    return list(hx or ())


def _tensor(lengths: Lengths) -> Tensor | None:
    return None if lengths is None else as_tensor(lengths)


class LSTMForward(BuiltIn):
    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None, lengths: Lengths = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The output at each step, and the last state (h, c)."""
        output, h, c = self._node.run_recurrent(input, _pair(self._kind, hx), _tensor(lengths))
        return output, (h, c)


class GRUForward(BuiltIn):
    def forward(self, input: Tensor, hx: Tensor | None = None, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        """The output at each step, and the last state."""
        output, h = self._node.run_recurrent(input, [hx], _tensor(lengths))
        return output, h


class LSTMCellForward(BuiltIn):
    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The next state (h, c)."""
        h, c = self._node.run_cell(input, _pair(self._kind, hx))
        return h, c


class GRUCellForward(BuiltIn):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        """The next state."""
        return self._node.run_cell(input, [hx])[0]
