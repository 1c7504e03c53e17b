"""The layers that take or give more than a tensor, and `nn.init`."""

import inspect
from collections.abc import Callable
from typing import Any

import kiln
import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .compare import Run, assert_close, assert_same_distribution, full_precision, values  # noqa: F401
from .draw import CASES, Call, Draw, draws

# The arguments of the constructor, and of a call.
Case = Callable[[Draw], tuple[Call, Call]]


def sequences(d: Draw, batch: list[int], batch_first: bool, length: int, features: int) -> Any:
    return d.tensor([*batch, length, features] if batch_first else [length, *batch, features])


def recurrent(parts: int) -> Case:
    def draw(d: Draw) -> tuple[Call, Call]:
        options = d.some(num_layers=d.randint(1, 3), bias=d.chance(), batch_first=d.chance(), bidirectional=d.chance())
        options |= d.some(dropout=d.one(0.0, 1.0))
        batch, steps = d.one([], [1], [3], [4]), d.randint(1, 5)
        shape = [options.get("num_layers", 1) * (1 + options.get("bidirectional", False)), *batch, 6]
        given = d.some(hx=(d.tensor(shape), d.tensor(shape)) if parts == 2 else d.tensor(shape))
        given |= d.some(lengths=d.integers(batch, 1, steps + 1)) if batch else {}
        return Call(5, 6, **options), Call(sequences(d, batch, options.get("batch_first", False), steps, 5), **given)

    return draw


def cell(parts: int) -> Case:
    def draw(d: Draw) -> tuple[Call, Call]:
        batch = d.one([], [1], [3])
        state = [d.tensor([*batch, 6]) for _ in range(parts)]
        given = d.some(hx=tuple(state) if parts == 2 else state[0])
        return Call(5, 6, **d.some(bias=d.chance())), Call(d.tensor([*batch, 5]), **given)

    return draw


def mask(d: Draw, shape: list[int]) -> Any:
    """It never hides the first key."""
    hidden = d.numpy.random(shape) < 0.3
    hidden[..., 0] = False
    return d.lay_out(hidden.astype(float), "bool") if d.chance() else d.tensor(shape)


def masks(d: Draw, batch: list[int], queries: int, keys: int, padding: str, other: str) -> dict[str, Any]:
    given = d.some(**{padding: mask(d, [*batch, keys])})
    by_head = [2 * (batch or [1])[0], queries, keys]
    return given | d.one({}, {"is_causal": True}, {other: mask(d, d.one([queries, keys], by_head))})


def attention(d: Draw) -> tuple[Call, Call]:
    options = d.some(dropout=d.one(0.0, 0.0, 1.0), bias=d.chance(), batch_first=d.chance())
    options |= d.one({}, {}, {"kdim": 5, "vdim": 8}, {"vdim": 3})
    batch, queries, keys, is_first = d.one([], [1], [3]), d.randint(1, 6), d.randint(1, 6), options.get("batch_first")
    sizes = [(queries, 8), (keys, options.get("kdim", 8)), (keys, options.get("vdim", 8))]
    given = masks(d, batch, queries, keys, "key_padding_mask", "attn_mask")
    given |= d.some(need_weights=d.chance(), average_attn_weights=d.chance())
    return Call(8, 2, **options), Call(*(sequences(d, batch, bool(is_first), *size) for size in sizes), **given)


def encoder(d: Draw) -> tuple[Call, Call]:
    options = d.some(activation="gelu", layer_norm_eps=0.01, batch_first=d.chance(), norm_first=True, bias=d.chance())
    batch, length = d.one([], [1], [3]), d.randint(1, 6)
    given = masks(d, batch, length, length, "src_key_padding_mask", "src_mask")
    x = sequences(d, batch, options.get("batch_first", False), length, 8)
    return Call(8, 2, 12, d.one(0.0, 0.0, 1.0), **options), Call(x, **given)


SEQUENCE_LAYERS: dict[str, Case] = {
    "LSTM": recurrent(2),
    "GRU": recurrent(1),
    "LSTMCell": cell(2),
    "GRUCell": cell(1),
    "MultiheadAttention": attention,
    "TransformerEncoderLayer": encoder,
}


def flat(result: Any) -> list[Any]:
    return [x for part in result for x in flat(part)] if isinstance(result, tuple) else [result]


def call_pytorch(layer: Any, x: Any, *args: Any, lengths: Any = None, **options: Any) -> Any:
    """It takes lengths in a packed sequence, and `is_causal` only beside that mask."""
    if lengths is not None:
        output, state = layer(pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False), **options)
        return pad_packed_sequence(output, layer.batch_first, total_length=x.shape[layer.batch_first])[0], state
    if options.get("is_causal"):
        time = int(x.ndim == 3 and getattr(layer, "self_attn", layer).batch_first)
        shape = x.shape[time], (*args, x)[0].shape[time]
        options["attn_mask" if args else "src_mask"] = torch.ones(shape, dtype=torch.bool).triu(1)
    return layer(x, *args, **options)


@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_layer(name: str, device: str) -> None:
    kiln.manual_seed(1)
    torch.manual_seed(1)
    for d in draws(name, CASES):
        d.dtype, d.ties = "float64", False
        made, call = SEQUENCE_LAYERS[name](d)
        what, training = f"{name}{made} of {call}", d.chance(0.7)
        ours, theirs = (
            getattr(lib.nn, name)(*made.args, **made.kwargs).double().train(training) for lib in (kiln, torch)
        )
        assert list(ours.state_dict()) == list(theirs.state_dict()), what
        for key, start in theirs.state_dict().items():
            assert_same_distribution(values(ours.state_dict()[key]), values(start), f"{what}: {key}")
            start.normal_(0, 0.5)
        ours.to(device).load_state_dict({key: kiln.tensor(x.numpy()) for key, x in theirs.state_dict().items()})

        got = Run(kiln, lambda *args, layer=ours, **given: flat(layer(*args, **given)), call, device)
        expected = Run(torch, lambda *args, layer=theirs, **given: flat(call_pytorch(layer, *args, **given)), call)
        assert got.plain_outputs == expected.plain_outputs, what
        upstream = [d.tensor(x.shape, grad=False) for x in expected.outputs]
        got.backward(upstream)
        expected.backward(upstream)
        for key, x in expected.tensors().items():
            assert_close(got.tensors()[key], x, 1e-10, f"{what}: {key}")
        for (key, a), b in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            assert_close(a.grad, b.grad, 1e-10, f"{what}: the gradient of {key}")


@pytest.mark.parametrize("name", ["LSTM", "GRU", "TransformerEncoderLayer"])
def test_first_weights_of_a_wide_layer(name: str) -> None:
    ours, theirs = (getattr(lib.nn, name)(48, 24).state_dict() for lib in (kiln, torch))
    for key, expected in theirs.items():
        assert_same_distribution(values(ours[key]), values(expected), key)


INITS: list[tuple[str, dict[str, Any]]] = [
    *((name, {}) for name in kiln.nn.init.__all__ if name not in ("calculate_gain", "constant_", "eye_")),
    ("constant_", {"val": 0.25}),
    ("uniform_", {"a": -2, "b": 3}),
    ("normal_", {"mean": 1, "std": 0.1}),
    ("trunc_normal_", {"mean": 1, "std": 0.5, "a": 0, "b": 1.5}),
    ("trunc_normal_", {"a": 1.5, "b": 50}),
    ("trunc_normal_", {"a": -0.1, "b": 0.4}),
    ("xavier_uniform_", {"gain": 2}),
    ("xavier_normal_", {"gain": 2}),
    ("kaiming_uniform_", {"a": 5**0.5}),
    ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
    ("orthogonal_", {"gain": 3}),
]


@pytest.mark.parametrize(("name", "options"), INITS)
def test_init(name: str, options: dict[str, Any], device: str) -> None:
    kiln.manual_seed(1)
    torch.manual_seed(1)
    ours, theirs = (getattr(lib.nn.init, name) for lib in (kiln, torch))
    assert all(a == b for a, b in zip(*(inspect.signature(f).parameters for f in (ours, theirs)), strict=False))
    weight = kiln.nn.Parameter(kiln.empty(100, 40, 3, 3, device=device))
    assert ours(weight, **options) is weight
    assert_same_distribution(values(weight), values(theirs(torch.empty(100, 40, 3, 3), **options)), name)


@pytest.mark.parametrize("shape", [(5, 9), (9, 5), (30, 30)])
def test_orthogonal_and_identity_matrices(shape: tuple[int, int], device: str) -> None:
    weight = kiln.empty(shape, dtype=kiln.float64, device=device)
    assert np.allclose(np.linalg.svd(values(kiln.nn.init.orthogonal_(weight, 2)))[1], 2, rtol=1e-13, atol=0)
    assert_close(kiln.nn.init.eye_(weight), torch.eye(*shape), 0)


def test_gains() -> None:
    for name in ("linear", "conv1d", "conv2d", "conv3d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"):
        for param in (None, 0.2):
            assert kiln.nn.init.calculate_gain(name, param) == pytest.approx(torch.nn.init.calculate_gain(name, param))
