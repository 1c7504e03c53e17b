"""More of the table: products, normalisation, pooling and losses."""

from typing import Any

from .cases import TABLE, case, wider
from .draw import Call, Draw, Input

# Products


@case("matmul Tensor.__matmul__")
def matmul(d: Draw) -> Call:
    batch, (m, k, n) = d.shape(0, 2, most=12), (d.size() for _ in range(3))
    a = [k] if d.chance(0.15) else [*d.within(batch), m, k]
    b = [k] if d.chance(0.15) else [*d.within(batch), k, n]
    return Call(d.tensor(a), d.tensor(b))


@case("linear")
def linear(d: Draw) -> Call:
    x, features = d.tensor(d.shape(1)), d.size()
    return Call(x, d.tensor([features, x.shape[-1]]), **d.some(bias=d.tensor([features])))


def convolution(d: Draw, rank: int, transposed: bool = False) -> Call:
    def size(low: int, high: int) -> Any:
        return d.pair(low, high) if rank == 2 else d.randint(low, high)

    options = d.some(stride=size(1, 3), padding=size(0, 2), dilation=size(1, 2), groups=d.one(1, 1, 2, 3, 8))
    groups = options.get("groups", 1)
    c_in, c_out = (d.one(1, 1, 2, 3, 8, 16 if groups == 1 else 1) for _ in range(2))
    if transposed:
        options |= d.some(output_padding=size(0, 1)) if "stride" in options else {}
    elif d.chance(0.25):
        options |= {"padding": d.one("same", "same", "valid"), "stride": 1}
    x = [*d.one([], [1], [2], [3], [d.randint(0, 3)]), c_in * groups, *(d.randint(3, 13) for _ in range(rank))]
    if x[0] == 0:
        options.pop("output_padding", None)  # PyTorch does not check it for an empty batch
    channels = [c_in * groups, c_out] if transposed else [c_out * groups, c_in]
    weight = [*channels, *d.one([3] * rank, [d.randint(1, 4) for _ in range(rank)])]
    return Call(d.tensor(x), d.tensor(weight), d.maybe(d.tensor([c_out * groups])), **options)


TABLE["conv1d"] = lambda d: convolution(d, 1)
TABLE["conv2d"] = lambda d: convolution(d, 2)
TABLE["conv_transpose2d"] = lambda d: convolution(d, 2, transposed=True)


@case("scaled_dot_product_attention")
def attention(d: Draw) -> Call:
    batch = d.one(d.shape(0, 2, most=6), [2, 2])
    queries, keys, width = d.size(), d.size(1), d.one(1, 5, 8, 32, 48, 64)
    options = d.some(scale=d.one(0.1, 0.25), dropout_p=0.0)
    mask = [*d.within(batch), d.one(queries, 1), keys]
    options |= d.one({}, {"is_causal": True}, {"attn_mask": d.tensor(mask, "bool")}, {"attn_mask": d.tensor(mask)})
    options |= d.one({}, {}, {"window": d.one(1, 2, 5)})
    shared = d.one(batch, batch, d.within(batch))
    if batch and batch[-1] in (2, 4, 6) and d.one(False, True):
        shared = [*batch[:-1], batch[-1] // 2]
        options["enable_gqa"] = True
    shapes = [*batch, queries, width], [*shared, keys, width], [*shared, keys, d.one(width, width, 3)]
    return Call(*map(d.tensor, shapes), **options)


@case("positional_encoding")
def positional_encoding(d: Draw) -> Call:
    layout = d.one("planar", "interleaved") + d.one("_sin_cos", "_cos_sin")
    options = d.some(layout=layout, scale=d.one(0.5, 3.0), max_period=100.0, downscale_freq_shift=d.one(0.0, 0.5))
    options |= wider(d)
    return Call(d.tensor(d.shape(most=100), d.one(d.dtype, "int64")), d.size(1), **options)


# Normalisation and pooling


def spread(d: Draw, shape: list[int]) -> Input:
    """No ties: the gradient of a constant row is rounding error divided by the root of eps."""
    return d.between(shape, -2, 4)


@case("rms_norm")
def rms_norm(d: Draw) -> Call:
    row = [*d.shape(0, 1, least=1, most=5), d.size(3)]
    x = spread(d, [*d.shape(0, 2, most=40), *row])
    return Call(x, row, **d.some(weight=d.tensor(row), eps=d.one(1e-3, 0.5)))


@case("layer_norm")
def layer_norm(d: Draw) -> Call:
    call = rms_norm(d)
    return Call(*call.args, **call.kwargs, **d.some(bias=d.tensor(call.args[1])))


@case("batch_norm")
def batch_norm(d: Draw) -> Call:
    c = d.size(1)
    running = [d.tensor([c], writable=True), d.between([c], 0.5, 2, writable=True)]
    options = d.some(weight=d.tensor([c]), bias=d.tensor([c]), training=d.chance(0.8), momentum=d.random(), eps=0.01)
    x = spread(d, [d.randint(3, 6), c, *d.shape(0, 3, least=1, most=70)])
    return Call(x, *(running if d.chance(0.8) else [None, None]), **options)


@case("group_norm")
def group_norm(d: Draw) -> Call:
    groups = d.randint(1, 4)
    c = groups * d.one(1, 2, 3, 8)
    x = spread(d, [d.randint(0, 3), c, *d.shape(0, 1, least=1, most=8), d.size(3)])
    return Call(x, groups, **d.some(weight=d.tensor([c]), bias=d.tensor([c]), eps=0.01))


def image(d: Draw) -> Input:
    return d.tensor([*d.one([], [1], [2], [d.randint(0, 3)]), d.size(1), d.randint(2, 12), d.randint(2, 12)], wild=True)


def pool(d: Draw, **keywords: Any) -> Call:
    options = d.some(stride=d.pair(1, 3), padding=d.pair(0, 1), ceil_mode=d.chance(), **keywords)
    return Call(image(d), d.one(2, d.pair(1, 4)), **options)


TABLE["max_pool2d"] = lambda d: pool(d, dilation=d.pair(1, 2))
TABLE["avg_pool2d"] = lambda d: pool(d, count_include_pad=d.chance())
TABLE["adaptive_avg_pool2d"] = lambda d: Call(image(d), d.pair(1, 7))


TABLE["dropout"] = lambda d: Call(d.tensor(d.shape()), **d.one({"p": d.one(0.0, 1.0)}, {"training": False}))


# Losses


def loss_options(d: Draw, **keywords: Any) -> dict[str, Any]:
    return d.some(reduction=d.one("none", "mean", "sum"), **keywords)


@case("nll_loss")
def nll_loss(d: Draw) -> Call:
    classes, shape = d.size(1), d.shape(0, 3, most=100)
    options = loss_options(d, weight=d.between([classes], 0.2, 2, grad=False), ignore_index=d.randint(-1, classes))
    target = d.numpy.integers(0, classes, shape)
    target[d.numpy.random(shape) < 0.15] = options.get("ignore_index", -100)
    return Call(d.tensor([*shape[:1], classes, *shape[1:]]), d.lay_out(target, "int64"), **options)


@case("cross_entropy")
def cross_entropy(d: Draw) -> Call:
    call = nll_loss(d)
    return Call(*call.args, **call.kwargs, **d.some(label_smoothing=d.one(0.0, 0.1, 1.0)))


@case("mse_loss l1_loss")
def distance(d: Draw) -> Call:
    shape = d.shape()
    return Call(d.tensor(shape, wild=True), d.tensor(shape), **loss_options(d))


@case("binary_cross_entropy_with_logits")
def binary_cross_entropy(d: Draw) -> Call:
    shape = d.shape()
    weight, pos_weight = (d.between(d.within(shape), 0.2, 2, grad=False) for _ in range(2))
    return Call(d.tensor(shape), d.between(shape, 0, 1), **loss_options(d, weight=weight, pos_weight=pos_weight))
