"""The operators of Tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _kiln, _types
from ._ops import factory, functions
from ._ops.methods import FunctionMethods

if TYPE_CHECKING:
    from ._tensor import Tensor

_OPERANDS = (_kiln.TensorBase, float, int, np.number, np.bool_)


def _operator(function: Callable[[Tensor, Any], Any], doc: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS):
            return function(self, other)
        if isinstance(other, np.ndarray):
            return function(self, factory.tensor(other, device=self.device))
        return NotImplemented

    method.__doc__ = doc
    return method


def _in_place(function: Callable[[Tensor, Any], object], symbol: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        function(self, factory.tensor(other, device=self.device) if isinstance(other, np.ndarray) else other)
        return self

    method.__doc__ = f"self {symbol} other. Outside `no_grad` it is an error if either side requires a gradient."
    return method


def _logical(function: Callable[[Tensor, Any], Tensor], symbol: str) -> Callable[[Tensor, Any], Tensor]:
    def checked(self: Tensor, other: Any) -> Tensor:
        for operand in (self, factory.as_tensor(other)):
            if operand.dtype is not _types.dtype.bool:
                raise TypeError(f"{symbol} needs bool operands, not {operand.dtype.name}")
        return function(self, other)

    return _operator(checked, f"Elementwise {symbol} of bool tensors.")


def _raise_to(x: Tensor, exponent: Tensor | float) -> None:
    power = _kiln.pow(x, exponent)
    if power.shape != x.shape or power.is_floating_point() != x.is_floating_point():
        raise _kiln.Error(f"**=: {power.dtype.name} {list(power.shape)} does not fit {x.dtype.name} {list(x.shape)}")
    x.copy_(power)


class Operators(FunctionMethods):
    """The part of Tensor that holds its operators."""

    __slots__ = ()

    __add__ = _operator(_kiln.add, "self + other.")
    __sub__ = _operator(_kiln.sub, "self - other.")
    __mul__ = _operator(_kiln.mul, "self * other.")
    __truediv__ = _operator(_kiln.div, "self / other.")
    __pow__ = _operator(_kiln.pow, "self ** other.")
    __matmul__ = _operator(_kiln.matmul, "self @ other.")
    __radd__ = _operator(lambda x, y: _kiln.add(y, x), "other + self.")
    __rsub__ = _operator(lambda x, y: _kiln.sub(y, x), "other - self.")
    __rmul__ = _operator(lambda x, y: _kiln.mul(y, x), "other * self.")
    __rtruediv__ = _operator(lambda x, y: _kiln.div(y, x), "other / self.")
    __rpow__ = _operator(lambda x, y: _kiln.pow(y, x), "other ** self.")
    __rmatmul__ = _operator(lambda x, y: _kiln.matmul(y, x), "other @ self.")
    __eq__ = _operator(_kiln.eq, "self == other.")  # type: ignore[assignment]
    __ne__ = _operator(_kiln.ne, "self != other.")  # type: ignore[assignment]
    __lt__ = _operator(_kiln.lt, "self < other.")
    __le__ = _operator(_kiln.le, "self <= other.")
    __gt__ = _operator(_kiln.gt, "self > other.")
    __ge__ = _operator(_kiln.ge, "self >= other.")
    __and__ = __rand__ = _logical(_kiln.logical_and, "&")
    __or__ = __ror__ = _logical(_kiln.logical_or, "|")
    __xor__ = __rxor__ = _logical(_kiln.logical_xor, "^")
    __iand__ = _in_place(lambda x, y: x.copy_(x & y), "&=")
    __ior__ = _in_place(lambda x, y: x.copy_(x | y), "|=")
    __ixor__ = _in_place(lambda x, y: x.copy_(x ^ y), "^=")
    __neg__ = functions.neg
    __abs__ = functions.abs
    __hash__ = object.__hash__

    __iadd__ = add_ = _in_place(_kiln.add_, "+=")
    __isub__ = sub_ = _in_place(_kiln.sub_, "-=")
    __imul__ = mul_ = _in_place(_kiln.mul_, "*=")
    __itruediv__ = div_ = _in_place(_kiln.div_, "/=")
    __ipow__ = pow_ = _in_place(_raise_to, "**=")
