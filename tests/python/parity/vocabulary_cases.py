"""Cases for rounding, bits, the rarer functions and activations, repeats, diagonals, `einsum` and distances."""

import math
from dataclasses import replace
from typing import Any

from .cases import TABLE, anything, case, methods, unary
from .draw import DEVICE, FLOATS, INTEGERS, Call, Draw, DType, Input

# Maths and masks

case("sign floor ceil square isnan isinf isfinite")(unary)


@case("reciprocal expm1 log2 atan asin acos")
def smooth(d: Draw) -> Call:
    return unary(d) if d.chance() else Call(d.between(d.shape(), -1, 1))


@case("tan lgamma")
def with_poles(d: Draw) -> Call:
    return unary(d.finite_gradients())


TABLE["digamma"] = lambda d: Call(replace(anything(d), requires_grad=False))  # PyTorch's gradient has 9 digits


@case("round")
def rounded(d: Draw) -> Call:
    if d.chance():
        return Call(d.lay_out(d.numpy.integers(-9, 9, d.shape()) / 2, d.dtype)) if d.chance() else unary(d)
    return Call(d.tensor(d.shape(), wild=True), decimals=d.randint(-1, 2))


@case("remainder Tensor.__mod__")
def remainder(d: Draw) -> Call:
    shape = d.finite_gradients().shape()
    if d.chance(0.6):
        return Call(d.tensor(shape, wild=True), d.one(d.number(), d.tensor(d.within(shape), wild=True)))
    divisor = d.one(d.integers(d.within(shape), 1, 5), d.integers(shape or [1], -4, 0), d.randint(0, 3), -1.5)
    return Call(d.tensor(shape, d.one("int64", "int32")), divisor)


TABLE["Tensor.__rmod__"] = lambda d: Call(d.between(d.shape(), 0.5, 3, grad=False), d.number())
TABLE["Tensor.__imod__"] = lambda d: Call(d.tensor(d.shape(), writable=True), d.number())


@case("atan2")
def atan2(d: Draw) -> Call:
    shape = d.finite_gradients().shape()
    up = d.tensor(d.within(shape), d.one(d.dtype, "int64"), wild=True)  # PyTorch's gradient negates a uint8
    return Call(up, d.tensor(d.within(shape), d.any_dtype(), wild=True))


@case("lerp")
def lerp(d: Draw) -> Call:
    shape = d.shape()
    start, end, weight = (d.tensor(d.within(shape), wild=True) for _ in range(3))
    return Call(start, end, d.one(weight, d.number()))


@case("nan_to_num")
def nan_to_num(d: Draw) -> Call:
    d.non_finite = True
    return Call(anything(d), **d.some(nan=d.number(), posinf=d.number(), neginf=d.number()))


def bits(d: Draw, shape: list[int], **options: Any) -> Input:
    return d.tensor(shape, d.one(*INTEGERS, *INTEGERS, "bool", "bool", d.dtype), **options)


@case("bitwise_and bitwise_or bitwise_xor")
@case(methods("and or xor", "__{}__"))
def two_of_bits(d: Draw) -> Call:
    shape = d.shape()
    return Call(bits(d, shape), d.one(bits(d, d.within(shape)), d.randint(0, 9), d.chance()))


TABLE["bitwise_not"] = TABLE["Tensor.__invert__"] = lambda d: Call(bits(d, d.shape()))


@case("bitwise_left_shift bitwise_right_shift")
@case(methods("lshift rshift ilshift irshift", "__{}__"))
def shift(d: Draw) -> Call:
    x = d.tensor(d.shape(), d.choice(INTEGERS), writable=True)
    return Call(x, d.one(d.randint(0, 9), d.integers(d.within(x.shape), 0, d.one(8, 70), x.dtype)))


@case(methods("rlshift rrshift", "__{}__"))
def shifted_number(d: Draw) -> Call:
    return Call(d.integers(d.shape(), 0, 9), d.randint(-99, 99))


TABLE["nonzero"] = lambda d: Call(anything(d), **d.some(as_tuple=d.chance()))


@case("masked_select")
def masked_select(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.tensor(d.within(shape), d.any_dtype()), d.tensor(d.within(shape), "bool"))


# Activations


@case("logsigmoid mish hardswish")
def activation(d: Draw) -> Call:
    return Call(d.one(d.finite_gradients().tensor(d.shape(), wild=True), d.between(d.shape(), -120, 120)))


TABLE["elu"] = lambda d: Call(*activation(d).args, **d.some(alpha=d.number()))
TABLE["softplus"] = lambda d: Call(*activation(d).args, **d.some(beta=d.one(0.5, 2, -1), threshold=d.one(0, 1, 10)))


@case("glu")
def glu(d: Draw) -> Call:
    shape = d.shape(1)
    options = d.some(dim=d.dim(shape))
    shape[options.get("dim", -1)] *= d.one(2, 2, 2, 1)
    return Call(d.tensor(shape), **options)


# Arranging


@case("linspace")
def linspace(d: Draw) -> Call:
    options = d.some(dtype=DType(d.choice(FLOATS)), requires_grad=d.chance())
    return Call(d.number(), d.number(), d.size(), device=DEVICE, **options)


@case("meshgrid")
def meshgrid(d: Draw) -> Call:
    vectors = [d.tensor(d.shape(0, 1, most=16)) for _ in range(d.randint(1, 3))]
    return Call(*d.one(vectors, [vectors]), **d.some(indexing=d.one("ij", "xy")))


@case("repeat Tensor.repeat")
def repeat(d: Draw) -> Call:
    x = d.tensor(d.one(d.shape(most=100), d.shape(most=100), [2, 1] * 4), d.any_dtype())
    rank = min(len(x.shape) + d.randint(0, 2), 8)
    return Call(x, [d.one(0, 3, *[1, 2] * 8) for _ in range(rank)])


@case("repeat_interleave")
def repeat_interleave(d: Draw) -> Call:
    x = d.tensor(d.shape(1, most=300), d.any_dtype())
    options = d.some(dim=d.dim(x.shape))
    size = x.shape[options["dim"]] if options else math.prod(x.shape)
    return Call(x, d.one(d.randint(0, 3), d.integers(d.one([size], [size], [1], []), 0, 4)), **options)


@case("roll")
def roll(d: Draw) -> Call:
    x = anything(d, 1)
    dims = [d.dim(x.shape) for _ in range(d.randint(1, 3))]
    shifts = [d.randint(-9, 9) for _ in dims]
    return d.one(Call(x, shifts, dims), Call(x, shifts[0], dims[0]), Call(x, shifts[0]))


TABLE["diag"] = lambda d: Call(d.tensor(d.shape(1, 2), d.any_dtype()), **d.some(diagonal=d.randint(-3, 3)))


@case("diagonal")
def diagonal(d: Draw) -> Call:
    x = anything(d, 2)
    first, second = d.sample(range(-len(x.shape), 0), 2)
    return d.one(Call(x, **d.some(offset=d.randint(-4, 4))), Call(x, d.randint(-4, 4), first, second))


# Products and distances

TABLE["outer"] = lambda d: Call(d.tensor(d.shape(1, 1), d.any_dtype()), d.tensor(d.shape(1, 1), d.any_dtype()))


@case("einsum")
def einsum(d: Draw) -> Call:
    """With diagonals, ellipses, and sizes of 1 that broadcast. Some results are not valid."""
    sizes = {letter: d.randint(1, 4) for letter in "ijkB"}
    hidden, dtype = [d.randint(2, 3) for _ in range(d.one(0, 0, 1, 2))], d.one(d.dtype, d.dtype, d.dtype, "int64")
    parts, operands = [], []
    for _ in range(d.randint(1, 3)):
        own = {letter: d.one(size, size, size, 1) for letter, size in sizes.items()}
        letters = d.choices(list(sizes), k=d.randint(0, 3))
        shape, gap = [own[letter] for letter in letters], d.randint(0, len(letters))
        if hidden and d.chance(0.7):
            letters.insert(gap, "...")
            shape[gap:gap] = d.within(hidden)
        parts.append("".join(letters))
        operands.append(d.tensor(shape, dtype))
    result = [label for label in d.sample([*sizes, "..."], d.randint(0, 5)) if label in str(parts) or d.chance(0.1)]
    return Call(", ".join(parts) + d.one("", "->" + "".join(result)), *d.one(operands, [operands]))


@case("normalize")
def normalize(d: Draw) -> Call:
    x = d.tensor(d.shape(2, least=1))
    return Call(x, **d.some(p=d.one(1, 2, 3), dim=d.one(d.dim(x.shape), d.dims(x.shape))), eps=d.one(0.01, 1.3))


@case("cosine_similarity")
def cosine_similarity(d: Draw) -> Call:
    d.ties = False  # the gradient at a vector of zeros is 1 / eps, which f16 cannot hold
    shape = d.shape(2)
    return Call(d.tensor(shape), d.tensor(d.within(shape)), **d.some(dim=d.dim(shape), eps=1e-7))


@case("cdist")
def cdist(d: Draw) -> Call:
    d.ties = False  # a product leaves noise in place of a distance of 0
    batch, width, dtype = d.shape(0, 2, most=6), d.randint(2, 5), d.one("float64", "float32")
    first, second = (d.tensor([*d.within(batch), d.one(1, 3, 30), width]) for _ in range(2))
    modes = "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"
    options = d.some(p=d.one(0, 1, 2, 2, 2, 3, math.inf if d.dtype == "float64" else 1.5), compute_mode=d.choice(modes))
    return Call(replace(first, dtype=dtype), replace(second, dtype=dtype), **options)
