"""More of the table: resizing, volumes, sequences, and the losses of distances and of probabilities."""

from typing import Any

import torch

from .cases import TABLE, case
from .draw import Call, Draw
from .layer_cases import convolution, loss_options
from .references import REFERENCES


def per_axis(d: Draw, rank: int, *choices: Any) -> Any:
    return d.one(d.choice(choices), tuple(d.choice(choices) for _ in range(rank)))


def resizing(d: Draw, rank: int) -> dict[str, Any]:
    options = d.one({"size": per_axis(d, rank, 1, 3, 4, 7, 12)}, {"scale_factor": per_axis(d, rank, 0.5, 1, 2, 2.5, 3)})
    if d.chance():
        return options | d.some(mode="nearest")
    return options | {"mode": ["linear", "bilinear", "trilinear"][rank - 1]} | d.some(align_corners=d.chance())


@case("interpolate")
def interpolate(d: Draw) -> Call:
    rank = d.one(1, 2, 2, 3)
    x = d.tensor([d.randint(0, 3), d.randint(1, 4), *(d.one(1, 2, 4, 6) for _ in range(rank))])
    return Call(x, **resizing(d, rank))


@case("grid_sample")
def grid_sample(d: Draw) -> Call:
    rank, batch = d.one(2, 2, 3), d.randint(0, 3)
    modes = d.some(mode=d.one("bilinear", "nearest"), padding_mode=d.one("zeros", "border", "reflection"))
    sizes, points = ([d.randint(1, 5) for _ in range(rank)] for _ in range(2))
    grid = d.between([batch, *points, rank], -2.5, 2.5, grad=modes.get("mode") != "nearest")
    return Call(d.tensor([batch, d.randint(1, 4), *sizes]), grid, **modes, **d.some(align_corners=d.chance()))


@case("pixel_shuffle")
def pixel_shuffle(d: Draw) -> Call:
    r = d.randint(1, 3)
    return Call(d.tensor([*d.one([], [2], [2], [2, 3]), d.randint(1, 3) * r * r, 3, 2], d.any_dtype()), r)


@case("pixel_unshuffle")
def pixel_unshuffle(d: Draw) -> Call:
    r = d.randint(1, 3)
    return Call(d.tensor([*d.one([], [2], [2], [2, 3]), d.randint(1, 3), 3 * r, 2 * r], d.any_dtype()), r)


@case("conv3d")
def conv3d(d: Draw) -> Call:
    groups, inputs, outputs = (d.randint(1, 3) for _ in range(3))
    options = d.some(stride=per_axis(d, 3, 1, 2, 3), padding=per_axis(d, 3, 0, 1, 2), dilation=per_axis(d, 3, 1, 2))
    if d.chance(0.25):
        options |= {"padding": d.one("same", "same", "valid"), "stride": 1}
    x = d.tensor([*d.one([], [1], [2], [0]), inputs * groups, *(d.randint(3, 7) for _ in range(3))])
    weight = d.tensor([outputs * groups, inputs, *(d.randint(1, 3) for _ in range(3))])
    return Call(x, weight, d.maybe(d.tensor([outputs * groups])), groups=groups, **options)


TABLE["conv_transpose1d"] = lambda d: convolution(d, 1, transposed=True)


def pool(d: Draw, *sizes: Any, **keywords: Any) -> Call:
    x = d.tensor([*d.one([], [1], [3]), d.size(1), d.randint(4, 20)])
    return Call(x, *sizes, **d.some(**keywords))


def windows(d: Draw, **more: Any) -> Call:
    steps = {"stride": per_axis(d, 1, 1, 2, 3), "padding": per_axis(d, 1, 0, 1), "ceil_mode": d.chance()}
    return pool(d, per_axis(d, 1, 2, 3), **steps, **more)


TABLE["max_pool1d"] = lambda d: windows(d, dilation=1 if d.chance() else (1,))
TABLE["avg_pool1d"] = lambda d: windows(d, count_include_pad=d.chance())
TABLE["adaptive_avg_pool1d"] = lambda d: pool(d, per_axis(d, 1, 1, 3, 7))
TABLE["dropout2d"] = lambda d: Call(d.tensor(d.shape(3, 4)), **d.one({"p": d.one(0.0, 1.0)}, {"training": False}))


@case("rotary_embedding")
def rotary_embedding(d: Draw) -> Call:
    rows = d.shape(1, 3, least=1, most=60)
    options = d.some(positions=d.integers(d.within(rows), 0, 5000), base=100.0, interleaved=d.chance())
    return Call(d.tensor([*rows, 2 * d.randint(1, 9)]), **options)


def turn_as_complex_numbers(x: Any, positions: Any = None, base: float = 1e4, interleaved: bool = False) -> Any:
    half = x.shape[-1] // 2
    positions = torch.arange(x.shape[-2]) if positions is None else positions
    angles = positions[..., None] * base ** (-torch.arange(half, dtype=torch.float64) / half)
    dim = -1 if interleaved else -2
    pairs = x.double().unflatten(-1, (half, 2) if interleaved else (2, half))
    turned = torch.complex(*pairs.unbind(dim)) * torch.exp(1j * angles)
    return torch.stack([turned.real, turned.imag], dim).flatten(-2).to(x.dtype)


def distance(d: Draw, **keywords: Any) -> Call:
    shape = d.shape()
    return Call(d.tensor(shape), d.tensor(shape), **loss_options(d, **keywords))


TABLE["huber_loss"] = lambda d: distance(d, delta=d.one(0.5, 2.0))
TABLE["smooth_l1_loss"] = lambda d: distance(d, beta=d.one(0.0, 0.5, 2.0))


@case("kl_div")
def kl_div(d: Draw) -> Call:
    shape = d.shape(least=1)
    options = d.some(reduction=d.one("none", "mean", "sum", "batchmean"), log_target=d.chance())
    return Call(d.between(shape, -4, 0), d.between(shape, 0.01, 1), **options)


@case("binary_cross_entropy")
def binary_cross_entropy(d: Draw) -> Call:
    shape = d.shape()
    weight = d.between(d.within(shape), 0.2, 2, grad=False)
    return Call(d.between(shape, 0.01, 0.99), d.between(shape, 0, 1), **loss_options(d, weight=weight))


def probabilities(d: Draw) -> Call:
    shape = d.shape(1, least=1)
    weight = d.between([shape[:2][-1]], 0.2, 2, grad=False)
    options = loss_options(d, weight=weight, label_smoothing=d.one(0.0, 0.1, 1.0))
    return Call(d.tensor(shape), d.between(shape, 0, 1), **options)


of_classes = TABLE["cross_entropy"]
TABLE["cross_entropy"] = lambda d: probabilities(d) if d.chance(0.3) else of_classes(d)
REFERENCES["rotary_embedding"] = turn_as_complex_numbers
