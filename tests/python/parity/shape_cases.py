"""More of the table: views, arrangement, indexing and factories."""

import math
from dataclasses import replace
from typing import Any

from .cases import TABLE, anything, case, fill, unary, wider
from .draw import DEVICE, INTEGERS, Call, Draw, DType

# Views and arrangement


@case("reshape Tensor.reshape Tensor.view")
def reshape(d: Draw) -> Call:
    x = replace(anything(d), keeps_layout=True)
    cut = d.randint(0, len(x.shape))
    shape = d.one([*x.shape[:cut], math.prod(x.shape[cut:])], [math.prod(x.shape[:cut]), 1, *x.shape[cut:]])
    if d.chance():
        shape[d.dim(shape)] = -1
    return Call(x, shape)


@case("unflatten")
def unflatten(d: Draw) -> Call:
    x = anything(d, 1)
    dim = d.dim(x.shape)
    return Call(x, dim, d.one([1, x.shape[dim]], [-1, d.one(1, 2)], [max(x.shape[dim], 1), -1]))


@case("flatten")
def flatten(d: Draw) -> Call:
    x = anything(d)
    return Call(x, **d.some(start_dim=d.dim(x.shape), end_dim=d.dim(x.shape)))


@case("unbind unsqueeze")
def along(d: Draw) -> Call:
    x = anything(d, 1)
    return Call(x, d.dim(x.shape))


@case("squeeze")
def squeeze(d: Draw) -> Call:
    x = d.tensor(d.within(d.shape()))
    return Call(x, **d.some(dim=d.one(d.dim(x.shape), d.dims(x.shape))))


@case("narrow")
def narrow(d: Draw) -> Call:
    x, dim, start = select(d).args
    return Call(x, dim, start, d.randint(0, 2))


@case("chunk")
def chunk(d: Draw) -> Call:
    x = anything(d, 1)
    return Call(x, d.randint(1, 5), **d.some(dim=d.dim(x.shape)))


@case("transpose")
def transpose(d: Draw) -> Call:
    x = anything(d)
    return Call(x, d.dim(x.shape), d.dim(x.shape))


@case("permute Tensor.permute")
def permute(d: Draw) -> Call:
    x = anything(d)
    rank = len(x.shape)
    return Call(x, [dim - d.one(0, rank) for dim in d.sample(range(rank), rank)])


@case("Tensor.expand")
def expand(d: Draw) -> Call:
    shape = d.shape(1)
    x = d.tensor(d.within(shape), d.any_dtype())
    added = len(shape) - len(x.shape)
    return Call(x, shape[:added] + [d.one(size, size, -1) for size in shape[added:]])


@case("Tensor.view_as Tensor.expand_as")
def like_another(d: Draw) -> Call:
    x = anything(d)
    return Call(x, d.tensor([d.one(1, 1, 1, 3), *x.shape], grad=False))


@case("select")
def select(d: Draw) -> Call:
    x = anything(d, 1)
    dim = d.dim(x.shape)
    return Call(x, dim, d.randint(-x.shape[dim], x.shape[dim]))


def key(d: Draw, shape: list[int]) -> tuple[Any, ...]:
    """Ints, slices, None and an ellipsis, and in half of the keys index tensors, lists or a mask too."""
    picks, has_tensors = d.shape(1, 2, most=9), d.chance()

    def part(size: int) -> Any:
        if size and has_tensors and d.chance():
            return d.one(d.integers(d.within(picks), -size, size), [d.randrange(size)])
        if size and d.chance(0.3):
            return d.randrange(-size, size)
        return slice(d.maybe(d.randint(-6, 3)), d.maybe(d.randint(-2, 9)), d.maybe(d.randint(1, 3)))

    if has_tensors and d.chance(0.3):
        start = d.randint(0, len(shape))
        return (*[slice(None)] * start, d.tensor(shape[start : d.randint(start, len(shape))], "bool"))
    parts = [part(size) for size in shape]
    first, last = sorted(d.randint(0, len(parts)) for _ in range(2))
    parts = d.one(parts, parts[:first], [*parts[:first], ..., *parts[last:]])
    if d.chance(0.3):
        parts.insert(d.randint(0, len(parts)), None)
    return tuple(parts)


@case("Tensor.__getitem__")
def read_part(d: Draw) -> Call:
    x = anything(d)
    return Call(x, key(d, x.shape))


@case("Tensor.__setitem__")
def write_part(d: Draw) -> Call:
    x = anything(d, writable=True)
    return Call(x, key(d, x.shape), d.one(d.randint(0, 5), d.tensor([], x.dtype, grad=False)))


@case("cat")
def cat(d: Draw) -> Call:
    shape = d.shape(1, most=500)
    options = d.some(dim=d.dim(shape))
    dim = options.get("dim", 0) % len(shape)
    shapes = [[*shape[:dim], d.size(), *shape[dim + 1 :]] for _ in range(d.randint(1, 4))]
    return Call([d.tensor(each, d.any_dtype()) for each in shapes], **options)


@case("stack")
def stack(d: Draw) -> Call:
    shape = d.shape()
    return Call([d.tensor(shape, d.any_dtype()) for _ in range(d.randint(1, 4))], **d.some(dim=d.dim([*shape, 1])))


@case("split_with_sizes")
def split_with_sizes(d: Draw) -> Call:
    x = anything(d, 1)
    options = d.some(dim=d.dim(x.shape))
    size = x.shape[options.get("dim", 0)]
    first, second = sorted(d.randint(0, size) for _ in range(2))
    return Call(x, [first, second - first, size - second], **options)


@case("split")
def split(d: Draw) -> Call:
    x = anything(d, 1)
    return Call(x, d.randint(1, 9), **d.some(dim=d.dim(x.shape))) if d.chance(0.7) else split_with_sizes(d)


@case("flip Tensor.flip")
def flip(d: Draw) -> Call:
    x = anything(d)
    return Call(x, d.dims(x.shape))


@case("pad")
def pad(d: Draw) -> Call:
    mode = d.one("constant", "constant", "reflect", "replicate", "circular")
    if mode == "constant":
        x = anything(d, 1)
        amounts = [d.randint(-(0 not in x.shape), 3) for _ in range(2 * d.randint(1, len(x.shape)))]
        return Call(x, amounts, **d.some(mode=mode, value=abs(d.number())))
    sizes = [d.randint(2, 7) for _ in range(d.randint(1, 3))]
    amounts = [d.randint(-(size > 3), size - 1) for size in reversed(sizes) for _ in range(2)]
    return Call(d.tensor([*d.shape(1, 2, least=1, most=40), *sizes], wild=True), amounts, mode=mode)


@case("to_channels_last")
def images(d: Draw) -> Call:
    return Call(anything(d, 4))


TABLE["broadcast_shapes"] = lambda d: Call(*map(d.within, [d.shape()] * 3))


# Indexing


@case("index_select")
def index_select(d: Draw) -> Call:
    x = anything(d, 1)
    dim = d.dim(x.shape)
    return Call(
        x, dim, d.integers(d.shape(0, 1, most=40) if x.shape[dim] else [0], 0, x.shape[dim], d.choice(INTEGERS[:2]))
    )


@case("gather")
def gather(d: Draw) -> Call:
    x = anything(d, 1)
    dim = d.dim(x.shape)
    shape = [d.one(size, d.randint(min(size, 1), size)) for size in x.shape]
    shape[dim] = d.randint(0, 9)
    return Call(x, dim, d.integers(shape, 0, x.shape[dim]))


@case("scatter_add")
def scatter_add(d: Draw) -> Call:
    x, dim, index = gather(d).args
    return Call(x, dim, index, d.tensor(index.shape, x.dtype))


@case("one_hot")
def one_hot(d: Draw) -> Call:
    classes = d.size(1)
    return Call(d.integers(d.shape(most=200), 0, classes + d.chance(0.1)), **d.some(num_classes=classes))


@case("embedding")
def embedding(d: Draw) -> Call:
    rows = d.size(1)
    indices = d.integers(d.shape(most=200), 0, rows + d.chance(0.1), d.choice(INTEGERS[:2]))
    return Call(indices, d.tensor([rows, d.size()]), **d.some(padding_idx=d.randrange(-rows, rows)))


# Factories


def made(d: Draw, *args: Any, **kwargs: Any) -> Call:
    return Call(*args, **kwargs, **d.some(dtype=DType(d.any_dtype()), requires_grad=d.chance(0.3)), device=DEVICE)


TABLE["zeros"] = TABLE["ones"] = lambda d: d.one(made(d, d.shape()), made(d, *d.shape(1)), made(d, size=d.shape()))
TABLE["zeros_like"] = TABLE["ones_like"] = lambda d: made(d, anything(d)) if d.chance() else unary(d)
TABLE["full"] = lambda d: made(d, d.shape(), d.one(abs(d.number()), True))
TABLE["full_like"] = lambda d: made(d, *fill(d).args) if d.chance() else fill(d)
TABLE["eye"] = lambda d: made(d, *d.shape(1, 2))
TABLE["tensor"] = lambda d: made(d, data(d))
TABLE["as_tensor"] = lambda d: Call(d.one(data(d), d.between([3], 0, 9)), **wider(d), device=DEVICE)


def data(d: Draw) -> Any:
    array = d.numpy.uniform(0, 3, d.shape(most=30)).astype(d.one("float64", "float32", "float16", *INTEGERS, "bool"))
    return d.one(array, array.T, array.tolist())


@case("arange")
def arange(d: Draw) -> Call:
    if d.chance():
        bounds = [d.randint(-5, 5), d.randint(5, 40), d.randint(1, 4)]
        return Call(*d.one(bounds[1:2], bounds[:2], bounds), device=DEVICE, requires_grad=False)
    start, step = d.number(), d.one(0.1, 0.25, -0.3, 1.5)
    return Call(start, start + step * d.randint(0, 30), step, **d.some(dtype=DType(d.dtype)), device=DEVICE)
