"""The table of ops: for each name, a function that draws its arguments. "Tensor.x" is a method."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from .compare import Case
from .draw import DTYPES, FLOATS, Call, Draw, DType, Input

TABLE: dict[str, Case] = {}


def case(names: str) -> Callable[[Case], Case]:
    def register(function: Case) -> Case:
        TABLE.update(dict.fromkeys(names.split(), function))
        return function

    return register


def methods(names: str, pattern: str = "{}") -> str:
    return " ".join("Tensor." + pattern.format(name) for name in names.split())


def anything(d: Draw, min_rank: int = 0, **options: Any) -> Input:
    return d.tensor(d.shape(min_rank), d.any_dtype(), wild=True, **options)


def operand(d: Draw, shape: list[int]) -> Any:
    return d.number() if d.chance(0.25) else d.tensor(d.within(shape), d.any_dtype(), wild=True)


# Elementwise


@case("neg abs exp log log1p sqrt rsqrt sin cos erf relu sigmoid tanh clone detach")
@case(methods("__neg__ __abs__ contiguous"))
def unary(d: Draw) -> Call:
    return Call(anything(d))


TABLE["t"] = lambda d: Call(d.tensor(d.shape(0, 3), d.any_dtype()))


@case("silu")
def floating(d: Draw) -> Call:
    return Call(d.tensor(d.shape(), wild=True))


@case("gelu")
def gelu(d: Draw) -> Call:
    return Call(d.tensor(d.shape()), **d.some(approximate=d.one("none", "tanh")))


@case("leaky_relu")
def leaky_relu(d: Draw) -> Call:
    return Call(d.tensor(d.shape(), wild=True), **d.some(negative_slope=d.number()))


@case("mul div pow eq ne lt le gt ge")
@case(methods("add sub mul truediv pow eq ne lt le gt ge", "__{}__"))
def binary(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.tensor(d.within(shape), d.any_dtype(), wild=True), operand(d, shape))


@case(methods("radd rsub rmul rtruediv rpow", "__{}__"))
def number_first(d: Draw) -> Call:
    return Call(anything(d), d.number())


@case("add sub")
def scaled(d: Draw) -> Call:
    a, b = binary(d).args
    return Call(a, b, **d.some(alpha=d.randint(-2, 3)) if a.dtype == d.dtype else {})


@case("minimum maximum")
def two_tensors(d: Draw) -> Call:
    shape = d.shape()
    return Call(
        d.tensor(d.within(shape), d.any_dtype(), wild=True), d.tensor(d.within(shape), d.any_dtype(), wild=True)
    )


@case(methods("iadd isub imul itruediv", "__{}__"))
@case(methods("add_ sub_ mul_ div_ copy_"))
def in_place(d: Draw) -> Call:
    x = anything(d, writable=True)
    return Call(x, d.tensor(d.within(x.shape), d.one(x.dtype, d.any_dtype()), grad=False))


@case(methods("pow_ __ipow__"))
def raise_in_place(d: Draw) -> Call:
    return Call(d.between(d.shape(), 0.1, 3, writable=True), d.number())


@case(methods("rand ror rxor iand ior ixor", "__{}__"))
def logical(d: Draw) -> Call:
    x = d.tensor(d.shape(), "bool", writable=True)
    return Call(x, d.one(d.tensor(d.within(x.shape), "bool"), d.chance()))


@case("logical_and logical_or logical_xor")
def truths(d: Draw) -> Call:
    return two_tensors(d)


TABLE["logical_not"] = unary
TABLE["Tensor.zero_"] = lambda d: Call(anything(d, writable=True))


@case(methods("double float half bfloat16 long int byte bool tolist numel dim size is_floating_point"))
def converted(d: Draw) -> Call:
    return Call(d.between(d.shape(least=1), 0, 200) if d.chance() else d.tensor(d.shape(least=1), "uint8"))


TABLE["Tensor.is_contiguous"] = lambda d: Call(replace(anything(d), keeps_layout=True))
TABLE["Tensor.stride"] = lambda d: Call(replace(d.tensor(d.shape(least=2)), keeps_layout=True))
TABLE["Tensor.item"] = lambda d: Call(d.tensor([1] * d.randint(0, 2), d.any_dtype()))


@case("Tensor.fill_")
def fill(d: Draw) -> Call:
    return Call(anything(d, writable=True), abs(d.number()))


@case("Tensor.to")
def cast(d: Draw) -> Call:
    return Call(*converted(d).args, DType(d.choice(DTYPES)))


@case("clamp")
def clamp(d: Draw) -> Call:
    x = anything(d.finite_gradients())
    if d.chance():
        return Call(x, **d.some(min=d.number(), max=d.number()))
    low, high = (d.tensor(d.within(x.shape), wild=True) for _ in range(2))
    low.requires_grad &= not np.isin(low.stored[low.cut], high.stored).any()  # PyTorch drops it where the bounds meet
    return Call(x, **d.some(min=low, max=high))


@case("where")
def where(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.tensor(d.within(shape), "bool"), operand(d, shape), operand(d, shape))


@case("Tensor.where")
def where_else(d: Draw) -> Call:
    x = anything(d)
    return Call(x, d.tensor(d.within(x.shape), "bool"), operand(d, x.shape))


@case("masked_fill")
def masked_fill(d: Draw) -> Call:
    x = anything(d)
    value = d.one(d.number(), -math.inf) if x.dtype in FLOATS else d.randint(0, 3)
    return Call(x, d.tensor(d.within(x.shape), "bool"), value)


@case("tril triu")
def triangle(d: Draw) -> Call:
    return Call(anything(d, 2), **d.some(diagonal=d.randint(-4, 4)))


@case("sqrt_grad")
def sqrt_grad(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.between(shape, 0.1, 3), d.tensor(shape))


TABLE["sqrt_grad_out"] = lambda d: into(d, d.shape())


def into(d: Draw, shape: list[int]) -> Call:
    return Call(d.tensor(shape, writable=True), d.between(shape, 0.1, 3, grad=False), d.tensor(shape, grad=False))


@case("equal")
def nearly_equal(d: Draw) -> Call:
    x = d.numpy.normal(0, 1, d.shape(most=8))
    return Call(d.lay_out(x, d.dtype, writable=True), d.lay_out(x + d.one(0, 0, 1e-9, 0.5), d.dtype, writable=True))


TABLE["allclose"] = lambda d: Call(*nearly_equal(d).args, **d.some(rtol=0.01, atol=1.0, equal_nan=d.chance()))


# Reductions


def reduction(d: Draw, x: Input, **keywords: Any) -> Call:
    if d.chance(0.2):
        return Call(x, **d.some(**keywords))
    return Call(x, dim=d.one(d.dim(x.shape), tuple(d.dims(x.shape))), **d.some(keepdim=d.chance(), **keywords))


def wider(d: Draw) -> dict[str, Any]:
    return {"dtype": DType("float64")} if d.chance(0.2) else {}


@case("var std")
def deviation(d: Draw) -> Call:
    divisor: dict[str, Any] = d.one({"correction": d.one(0, 1, 0.5)}, {"unbiased": d.chance()})
    return reduction(d, d.tensor(d.shape(), wild=True), **divisor)


TABLE["sum"] = TABLE["mean"] = lambda d: reduction(d, anything(d), **wider(d))
TABLE["amax"] = TABLE["amin"] = TABLE["any"] = TABLE["all"] = lambda d: reduction(d, anything(d))


@case("norm")
def norm(d: Draw) -> Call:
    x = d.finite_gradients().tensor(d.shape(), wild=True)
    return reduction(d, x, p=d.one(1, 2, 3, 1.5, 0.5, math.inf))


@case("logsumexp")
def logsumexp(d: Draw) -> Call:
    x = anything(d.finite_gradients())
    return Call(x, d.one(d.dim(x.shape), d.dims(x.shape)), **d.some(keepdim=d.chance()))


@case("argmax argmin")
def extreme(d: Draw) -> Call:
    x = anything(d)
    return (
        Call(anything(d.finite_gradients()))
        if d.chance(0.25)
        else Call(x, d.dim(x.shape), **d.some(keepdim=d.chance()))
    )


TABLE["max"] = TABLE["min"] = lambda d: extreme(d) if d.chance(0.8) else two_tensors(d)


@case("cumsum")
def cumsum(d: Draw) -> Call:
    x = anything(d)
    return Call(x, dim=d.dim(x.shape), **wider(d))


@case("softmax log_softmax")
def softmax(d: Draw) -> Call:
    x = d.tensor(d.shape(), wild=True)
    return Call(x, dim=d.dim(x.shape), **wider(d))


@case("topk")
def topk(d: Draw) -> Call:
    x = anything(d, 1)
    options = d.some(dim=d.dim(x.shape), largest=d.chance(), sorted=True)
    return Call(x, d.randint(0, x.shape[options.get("dim", -1)]), **options)


@case("sum_to_size")
def sum_to_size(d: Draw) -> Call:
    x = d.tensor(d.shape(), wild=True)
    return Call(x, d.within(x.shape))
