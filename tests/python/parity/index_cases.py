"""More of the table: writing and adding by an index, products, sorting and instance_norm."""

import math
from typing import Any

import numpy as np

from .cases import anything, case, wider
from .draw import INTEGERS, Call, Draw
from .layer_cases import spread


@case("index_add")
def index_add(d: Draw) -> Call:
    x = anything(d, 1)
    dim = d.dim(x.shape)
    shape = list(x.shape)
    shape[dim] = d.one(d.randint(0, 9), 70) if x.shape[dim] else 0
    index = d.integers([shape[dim]], 0, x.shape[dim], d.choice(INTEGERS[:2]))
    return Call(x, dim, index, d.tensor(shape, x.dtype), **d.some(alpha=d.one(1, 2, 3)))


@case("scatter")
def scatter(d: Draw) -> Call:
    """With distinct indices, since PyTorch leaves the result of repeated ones open."""
    x = anything(d, 1)
    dim = d.dim(x.shape)
    shape = [d.one(size, d.randint(min(size, 1), size)) for size in x.shape]
    full = [x.shape[axis] if axis == dim % len(shape) else size for axis, size in enumerate(shape)]
    index = d.lay_out(d.numpy.random(full).argsort(dim).take(range(shape[dim]), dim), "int64", writable=True)
    return Call(x, dim, index, d.tensor(shape, x.dtype) if d.chance(0.8) else d.randint(0, 1))


@case("index_put")
def index_put(d: Draw) -> Call:
    x = d.tensor(d.shape(1, least=1), d.any_dtype())
    covered = d.randint(1, len(x.shape))
    leading, row = x.shape[:covered], x.shape[covered:]
    options = d.some(accumulate=d.chance())
    if d.chance(0.2):
        return Call(x, [d.integers(leading, 0, 2, "bool")], d.tensor(d.within(row), x.dtype), **options)
    count = d.randint(0, min(math.prod(leading), 40))
    rows = d.numpy.choice(math.prod(leading), count, replace=options.get("accumulate", False))
    places = [each - d.one(0, size) for each, size in zip(np.unravel_index(rows, leading), leading, strict=True)]
    indices = [d.lay_out(each, "int64", writable=True) for each in places]
    return Call(x, indices, d.tensor(d.within([count, *row]), x.dtype), **options)


def factors(d: Draw) -> Any:
    """Few enough that no product overflows."""
    return d.tensor([d.one(0, 1, 2, 3, 3, 7) for _ in range(d.randint(0, 3))], d.any_dtype())


@case("prod")
def prod(d: Draw) -> Call:
    x = factors(d)
    if math.prod(x.shape) < 10 and d.chance():
        return Call(x, **wider(d))
    return Call(x, d.dim(x.shape), **d.some(keepdim=d.chance()), **wider(d))


@case("cumprod")
def cumprod(d: Draw) -> Call:
    x = factors(d)
    return Call(x, dim=d.dim(x.shape), **wider(d))


@case("sort argsort")
def sort(d: Draw) -> Call:
    x = anything(d)
    return Call(x, **d.some(dim=d.dim(x.shape), descending=d.chance()), stable=True)


@case("instance_norm")
def instance_norm(d: Draw) -> Call:
    c = d.size(1)
    x = spread(d, [d.randint(1, 3), c, *d.shape(0, 1, least=1, most=8), d.size(3)])
    options = d.some(weight=d.tensor([c]), bias=d.tensor([c]), momentum=0.25, eps=0.01)
    if d.chance(0.3):
        return Call(x, **options)
    running = d.tensor([c], writable=True), d.between([c], 0.5, 2, writable=True)
    return Call(x, *running, **options, **d.some(use_input_stats=d.chance()))
