"""The operators of Tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _kiln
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

    method.__doc__ = f"self {symbol} other. The tape records the write."
    return method


def _by_copy(function: Callable[[Tensor, Any], Tensor], symbol: str) -> Callable[[Tensor, Any], Tensor]:
    def write(x: Tensor, other: Any) -> None:
        is_tracked = x.requires_grad or getattr(other, "requires_grad", False)
        result = function(x.clone() if is_tracked else x, other)  # its gradient may need x as it was
        if result.shape != x.shape or _kind(result) != _kind(x):
            raise _kiln.Error(
                f"{symbol}: {result.dtype.name} {list(result.shape)} does not fit {x.dtype.name} {list(x.shape)}"
            )
        x.copy_(result)

    return _in_place(write, symbol)


def _kind(x: Tensor) -> tuple[bool, bool]:
    return x.is_floating_point(), x.dtype.name == "bool"


class Operators(FunctionMethods):
    """The part of Tensor that holds its operators."""

    __slots__ = ()

    __add__ = _operator(_kiln.add, "self + other.")
    __sub__ = _operator(_kiln.sub, "self - other.")
    __mul__ = _operator(_kiln.mul, "self * other.")
    __truediv__ = _operator(_kiln.div, "self / other.")
    __pow__ = _operator(_kiln.pow, "self ** other.")
    __matmul__ = _operator(_kiln.matmul, "self @ other.")
    __mod__ = _operator(_kiln.remainder, "self % other.")
    __lshift__ = _operator(_kiln.bitwise_left_shift, "self << other.")
    __rshift__ = _operator(_kiln.bitwise_right_shift, "self >> other.")
    __radd__ = _operator(lambda x, y: _kiln.add(y, x), "other + self.")
    __rsub__ = _operator(lambda x, y: _kiln.sub(y, x), "other - self.")
    __rmul__ = _operator(lambda x, y: _kiln.mul(y, x), "other * self.")
    __rtruediv__ = _operator(lambda x, y: _kiln.div(y, x), "other / self.")
    __rpow__ = _operator(lambda x, y: _kiln.pow(y, x), "other ** self.")
    __rmatmul__ = _operator(lambda x, y: _kiln.matmul(y, x), "other @ self.")
    __rmod__ = _operator(lambda x, y: _kiln.remainder(y, x), "other % self.")
    __rlshift__ = _operator(lambda x, y: _kiln.bitwise_left_shift(y, x), "other << self.")
    __rrshift__ = _operator(lambda x, y: _kiln.bitwise_right_shift(y, x), "other >> self.")
    __eq__ = _operator(_kiln.eq, "self == other.")  # type: ignore[assignment]
    __ne__ = _operator(_kiln.ne, "self != other.")  # type: ignore[assignment]
    __lt__ = _operator(_kiln.lt, "self < other.")
    __le__ = _operator(_kiln.le, "self <= other.")
    __gt__ = _operator(_kiln.gt, "self > other.")
    __ge__ = _operator(_kiln.ge, "self >= other.")
    __and__ = __rand__ = _operator(_kiln.bitwise_and, "self & other.")
    __or__ = __ror__ = _operator(_kiln.bitwise_or, "self | other.")
    __xor__ = __rxor__ = _operator(_kiln.bitwise_xor, "self ^ other.")
    __invert__ = functions.bitwise_not
    __neg__ = functions.neg
    __abs__ = functions.abs
    __hash__ = object.__hash__

    __iadd__ = add_ = _in_place(_kiln.add_, "+=")
    __isub__ = sub_ = _in_place(_kiln.sub_, "-=")
    __imul__ = mul_ = _in_place(_kiln.mul_, "*=")
    __itruediv__ = div_ = _in_place(_kiln.div_, "/=")
    __ipow__ = pow_ = _by_copy(_kiln.pow, "**=")
    __imod__ = _by_copy(_kiln.remainder, "%=")
    __iand__ = _by_copy(_kiln.bitwise_and, "&=")
    __ior__ = _by_copy(_kiln.bitwise_or, "|=")
    __ixor__ = _by_copy(_kiln.bitwise_xor, "^=")
    __ilshift__ = _by_copy(_kiln.bitwise_left_shift, "<<=")
    __irshift__ = _by_copy(_kiln.bitwise_right_shift, ">>=")
