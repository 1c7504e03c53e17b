"""Every layer's signature, state, initialisation, results and gradients."""

import inspect
from collections.abc import Callable
from typing import Any

import kiln
import pytest
import torch

from .compare import assert_close, assert_same_distribution, dtype_name, full_precision, values  # noqa: F401
from .draw import CASES, Call, Draw, Input, draws
from .image_cases import resizing
from .test_sequence_layers import SEQUENCE_LAYERS

Layer = Callable[[Draw], tuple[Call, Input]]


def convolution(rank: int, transposed: bool = False) -> Layer:
    def draw(d: Draw) -> tuple[Call, Input]:
        size = d.pair if rank == 2 else d.randint
        options = d.some(stride=size(1, 2), padding=size(0, 2), dilation=size(1, 2), groups=2, bias=d.chance())
        if transposed:
            options |= d.some(output_padding=int(options.get("stride") == 2))
        elif d.chance(0.3):
            options |= {"padding": "same", "stride": 1}
        return Call(32, 48, size(2, 3), **options), d.tensor([2, 32] + [6] * rank)

    return draw


def batch_norm(*shapes: list[int], momenta: tuple[float | None, ...] = (0.3, None)) -> Layer:
    def draw(d: Draw) -> tuple[Call, Input]:
        options = d.some(eps=0.01, momentum=d.choice(momenta), affine=d.chance(), track_running_stats=d.chance(0.7))
        return Call(3, **options), d.tensor(d.choice(shapes))

    return draw


def row_norm(d: Draw, **more: Any) -> tuple[Call, Input]:
    return Call(d.one(6, (3, 6)), **d.some(eps=0.01, elementwise_affine=d.chance(), **more)), d.tensor([2, 3, 6])


def on_images(d: Draw, *args: Any, **keywords: Any) -> tuple[Call, Input]:
    return Call(*args, **d.some(**keywords)), d.tensor([2, 6, 7, 8])


def pool(d: Draw, **more: Any) -> tuple[Call, Input]:
    return on_images(d, d.pair(2, 3), stride=d.pair(1, 3), padding=d.pair(0, 1), ceil_mode=d.chance(), **more)


def pool1d(d: Draw, **more: Any) -> tuple[Call, Input]:
    return Call(d.one(2, (3,)), **d.some(stride=2, padding=1, ceil_mode=d.chance(), **more)), d.tensor([2, 3, 9])


LAYERS: dict[str, Layer] = {
    "Linear": lambda d: (Call(20, 300, **d.some(bias=d.chance())), d.tensor([*d.shape(0, 2, most=9), 20])),
    "Embedding": lambda d: (Call(30, 99, **d.some(padding_idx=d.randint(-3, 3))), d.integers([9, 9], 0, 30)),
    "Conv1d": convolution(1),
    "Conv2d": convolution(2),
    "ConvTranspose2d": convolution(2, transposed=True),
    "Conv3d": convolution(3),
    "ConvTranspose1d": convolution(1, transposed=True),
    "MaxPool1d": lambda d: pool1d(d, dilation=2),
    "AvgPool1d": lambda d: pool1d(d, count_include_pad=d.chance()),
    "AdaptiveAvgPool1d": lambda d: (Call(d.randint(1, 9)), d.tensor([2, 3, 7])),
    "Upsample": lambda d: (Call(**resizing(d, 2)), d.tensor([2, 3, 4, 6])),
    "PixelShuffle": lambda d: (Call(2), d.tensor([2, 8, 3, 4])),
    "PixelUnshuffle": lambda d: (Call(2), d.tensor([2, 3, 4, 6])),
    "ELU": lambda d: on_images(d, alpha=0.5),
    "Softplus": lambda d: on_images(d, beta=2.0, threshold=3.0),
    "GLU": lambda d: on_images(d, dim=1),
    "Dropout2d": lambda d: on_images(d, d.one(0.0, 1.0)),
    **dict.fromkeys(["Mish", "Hardswish", "LogSigmoid"], on_images),
    "LayerNorm": lambda d: row_norm(d, bias=d.chance()),
    "RMSNorm": row_norm,
    "GroupNorm": lambda d: on_images(d, d.randint(1, 3), 6, eps=0.01, affine=d.chance()),
    "BatchNorm1d": batch_norm([5, 3], [2, 3, 4]),
    "BatchNorm2d": batch_norm([2, 3, 4, 5]),
    "InstanceNorm1d": batch_norm([3, 5], [2, 3, 4], momenta=(0.3,)),
    "InstanceNorm2d": batch_norm([3, 4, 5], [2, 3, 4, 5], momenta=(0.3,)),
    "MaxPool2d": lambda d: pool(d, dilation=d.pair(1, 2)),
    "AvgPool2d": lambda d: pool(d, count_include_pad=d.chance()),
    "AdaptiveAvgPool2d": lambda d: on_images(d, d.pair(1, 9)),
    "LeakyReLU": lambda d: on_images(d, negative_slope=0.2),
    "GELU": lambda d: on_images(d, approximate="tanh"),
    "Dropout": lambda d: on_images(d, d.one(0.0, 1.0)),
    "Flatten": lambda d: on_images(d, start_dim=d.randint(0, 2), end_dim=d.one(2, -2)),
    **dict.fromkeys(["Softmax", "LogSoftmax"], lambda d: on_images(d, d.randint(-4, 3))),
    **dict.fromkeys(["ReLU", "SiLU", "Sigmoid", "Tanh", "Identity"], on_images),
}
NOT_LAYERS = {"Module", "ModuleList", "Sequential"}


def test_every_layer_has_a_case() -> None:
    classes = {name: x for name, x in vars(kiln.nn).items() if inspect.isclass(x)}
    modules = {name for name, x in classes.items() if issubclass(x, kiln.nn.Module)}
    assert modules == LAYERS.keys() | SEQUENCE_LAYERS.keys() | NOT_LAYERS


@pytest.mark.parametrize("name", LAYERS)
def test_positional_arguments_are_in_pytorchs_order(name: str) -> None:
    ours, theirs = (
        [p.name for p in inspect.signature(getattr(lib.nn, name)).parameters.values() if p.kind != p.KEYWORD_ONLY]
        for lib in (kiln, torch)
    )
    assert ours == theirs[: len(ours)]


def described(module: Any) -> list[Any]:
    state = [(name, list(x.shape), dtype_name(x)) for name, x in module.state_dict().items()]
    return [state, [name for name, _ in module.named_parameters()], [name for name, _ in module.named_buffers()]]


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name: str, device: str) -> None:
    kiln.manual_seed(1)
    torch.manual_seed(1)
    for d in draws(name, CASES // 4):
        d.dtype, d.ties = "float64", False
        call, x = LAYERS[name](d)
        what = f"{name}{call} of {x}"
        ours, theirs = (getattr(lib.nn, name)(*call.args, **call.kwargs) for lib in (kiln, torch))
        assert described(ours) == described(theirs), what
        for key, start in theirs.state_dict().items():
            got, expected = values(ours.state_dict()[key]), values(start)
            assert_same_distribution(got, expected, f"{what}: {key}")
            fixed = (expected == 0) | (expected == 1)
            assert fixed.sum() < 3 < fixed.size or (got[fixed] == expected[fixed]).all(), f"{what}: {key}"

        ours, theirs = ours.double().to(device), theirs.double()
        for parameter in theirs.parameters():
            torch.nn.init.normal_(parameter)
        ours.load_state_dict({key: kiln.tensor(value.numpy()) for key, value in theirs.state_dict().items()})
        for scale, training in enumerate([True, True, False], 1):
            inputs = x.make(kiln, device), x.make(torch)
            factor = scale if x.requires_grad else 1  # so that running statistics have something to follow
            outputs = [layer.train(training)(each * factor) for layer, each in zip((ours, theirs), inputs, strict=True)]
            assert_close(outputs[0], outputs[1], 1e-10, what)
            if outputs[1].requires_grad:
                upstream = d.tensor(outputs[1].shape, grad=False)
                outputs[0].backward(upstream.make(kiln, device))
                outputs[1].backward(upstream.make(torch))
            for a, b in zip([inputs[0], *ours.parameters()], [inputs[1], *theirs.parameters()], strict=True):
                if b.requires_grad:
                    assert_close(a.grad, b.grad, 1e-10, f"{what}: a gradient")
        for key, expected in theirs.state_dict().items():
            assert_close(ours.state_dict()[key], expected, 1e-10, f"{what}: {key}")


def test_containers_name_their_children_alike() -> None:
    ours, theirs = (
        nn.ModuleList([nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Sequential(nn.BatchNorm1d(3))), nn.LayerNorm(3)])
        for nn in (kiln.nn, torch.nn)
    )
    assert described(ours) == described(theirs)
