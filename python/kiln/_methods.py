"""The operators of Tensor, and those of its methods that are also top-level functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _kiln, _types
from ._ops import arrange, elementwise, factory, layers, reduce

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


class FunctionMethods(_kiln.TensorBase):
    """The part of Tensor in which `x.f(...)` is `kiln.f(x, ...)`."""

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
    __and__ = __rand__ = _logical(lambda x, y: _kiln.where(x, y, False), "&")
    __or__ = __ror__ = _logical(lambda x, y: _kiln.where(x, True, y), "|")
    __xor__ = __rxor__ = _logical(_kiln.ne, "^")
    __iand__ = _in_place(lambda x, y: x.copy_(x & y), "&=")
    __ior__ = _in_place(lambda x, y: x.copy_(x | y), "|=")
    __ixor__ = _in_place(lambda x, y: x.copy_(x ^ y), "^=")
    __neg__ = elementwise.neg
    __abs__ = elementwise.abs
    __hash__ = object.__hash__

    __iadd__ = add_ = _in_place(_kiln.add_, "+=")
    __isub__ = sub_ = _in_place(_kiln.sub_, "-=")
    __imul__ = mul_ = _in_place(_kiln.mul_, "*=")
    __itruediv__ = div_ = _in_place(_kiln.div_, "/=")
    __ipow__ = pow_ = _in_place(_raise_to, "**=")

    abs = elementwise.abs
    add = elementwise.add
    clamp = elementwise.clamp
    cos = elementwise.cos
    div = elementwise.div
    eq = elementwise.eq
    erf = elementwise.erf
    exp = elementwise.exp
    ge = elementwise.ge
    gt = elementwise.gt
    le = elementwise.le
    log = elementwise.log
    lt = elementwise.lt
    masked_fill = elementwise.masked_fill
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    mul = elementwise.mul
    ne = elementwise.ne
    neg = elementwise.neg
    pow = elementwise.pow
    relu = elementwise.relu
    rsqrt = elementwise.rsqrt
    sigmoid = elementwise.sigmoid
    sin = elementwise.sin
    sqrt = elementwise.sqrt
    sub = elementwise.sub
    tanh = elementwise.tanh

    all = reduce.all
    allclose = reduce.allclose
    amax = reduce.amax
    amin = reduce.amin
    any = reduce.any
    argmax = reduce.argmax
    argmin = reduce.argmin
    cumsum = reduce.cumsum
    equal = reduce.equal
    log_softmax = reduce.log_softmax
    logsumexp = reduce.logsumexp
    max = reduce.max
    mean = reduce.mean
    min = reduce.min
    norm = reduce.norm
    softmax = reduce.softmax
    std = reduce.std
    sum = reduce.sum
    sum_to_size = reduce.sum_to_size
    topk = reduce.topk
    var = reduce.var

    chunk = arrange.chunk
    clone = arrange.clone
    detach = arrange.detach
    flatten = arrange.flatten
    gather = arrange.gather
    index_select = arrange.index_select
    narrow = arrange.narrow
    scatter_add = arrange.scatter_add
    select = arrange.select
    split_with_sizes = arrange.split_with_sizes
    squeeze = arrange.squeeze
    t = arrange.t
    transpose = arrange.transpose
    tril = arrange.tril
    triu = arrange.triu
    unbind = arrange.unbind
    unflatten = arrange.unflatten
    unsqueeze = arrange.unsqueeze

    matmul = layers.matmul

    multinomial = factory.multinomial
