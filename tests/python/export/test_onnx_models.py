"""Layers, the zoo's networks and the examples' models in onnxruntime, at another batch size than the example's."""

# ruff: noqa: F811

import importlib
import sys
from pathlib import Path

import kiln
import numpy as np
import pytest
from interop import programs
from kiln import nn
from onnx_runs import Exported, assert_agree, export, needs_onnx  # noqa: F401

pytestmark = needs_onnx

ZOO = Path(__file__).resolve().parents[3] / "bench/zoo"


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("options", [{"bias": False}, {"num_layers": 2, "bidirectional": True, "dropout": 0.5}])
def test_recurrent_layers_take_any_length(kind, options, export):
    layer = kind(3, 5, batch_first=True, **options)
    exported = export(layer, kiln.randn(2, 4, 3), dynamic_axes={"input": {1: "length"}})
    assert exported.op_types().count(kind.__name__) == (4 if "num_layers" in options else 1)
    for shape in (1, 1, 3), (5, 17, 3):
        exported.check(layer.eval(), kiln.randn(*shape))


def test_a_recurrent_layer_with_a_state_and_lengths(export):
    layer = nn.LSTM(3, 5, bidirectional=True).double()

    def inputs(steps, lengths):
        state = tuple(kiln.randn(2, len(lengths), 5).double() for _ in "hc")
        return kiln.randn(steps, len(lengths), 3).double(), state, kiln.tensor(lengths)

    axes = {"x": {0: "steps", 1: "batch"}, "h": {1: "batch"}, "c": {1: "batch"}}
    exported = export(layer, inputs(4, [4, 2]), input_names=["x", "h", "c", "lengths"], dynamic_axes=axes)
    assert exported.sizes()["lengths"] == ["batch"]
    exported.check(layer, *inputs(7, [3, 0, 7, 1]))


def test_recurrent_layers_without_a_batch_and_cells(export):
    layer, cell = nn.GRU(3, 5), nn.LSTMCell(3, 5)
    export(layer, kiln.randn(4, 3)).check(layer, kiln.randn(9, 3))
    export(cell, kiln.randn(4, 3)).check(cell, kiln.randn(9, 3))


def test_attention_layers_with_masks(export):
    layers = nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.MultiheadAttention(8, 2)])

    def model(x, is_padding):
        y = layers[0](x, src_key_padding_mask=is_padding, is_causal=True).transpose(0, 1)
        return layers[1](y[:1], y, y, key_padding_mask=is_padding)

    def inputs(batch, length):
        return kiln.randn(batch, length, 8), kiln.rand(batch, length) < 0.4

    exported = export(model, inputs(2, 5), module=layers, dynamic_axes={f"input_{i}": {1: "length"} for i in (0, 1)})
    layers.eval()
    for sizes in (1, 1), (7, 2), (3, 19):
        exported.check(model, *inputs(*sizes))


@pytest.fixture(scope="module")
def zoo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZOO_LIBRARY", "kiln")
        patch.syspath_prepend(ZOO)
        found = importlib.import_module("models").MODELS | importlib.import_module("more_models").MODELS
        for name in "models", "more_models", "library":
            del sys.modules[name]
    return found


def zoo_inputs(name, model, batch):
    """A small batch, with as many targets as tokens where the model takes those flat."""
    rng = np.random.default_rng(batch)
    if name == "llama":
        angles = rng.random((2, 6, 24), np.float32)
        return [*rng.integers(4096, size=(2, batch, 6)), *angles]
    if name in ("lstm", "wavenet"):
        return list(rng.integers(96, size=(2, 7, batch) if name == "lstm" else (2, batch, 40)))
    if name == "graph":
        edges = rng.integers(batch, size=(2, 3 * batch))
        weights = rng.random((3 * batch, 1), np.float32)
        return [rng.random((batch, 128), np.float32), *edges, weights, rng.integers(8, size=batch)]
    arrays = model.batch(rng)
    return [x[:batch] if len(x) == len(arrays[0]) else x for x in arrays]


ZOO_AXES = {
    "lstm": {f"input_{i}": {0: "steps", 1: "batch"} for i in (0, 1)},
    "graph": {f"input_{i}": {0: "edges"} for i in (1, 2, 3)},
}
ZOO_NAMES = [
    "llama",
    "vit",
    "unet",
    "convnext",
    "lstm",
    "pinn",
    "field",
    "ppo",
    "vae",
    "graph",
    "dcgan",
    "wavenet",
    "mixer",
    "recommender",
    "mobilenet",
]


def test_the_whole_zoo_is_listed(zoo):
    assert list(zoo) == ZOO_NAMES


@pytest.mark.parametrize("name", ZOO_NAMES)
def test_the_zoo(name, zoo, export, monkeypatch):
    """A loss hides much, so the model also returns what its losses were given."""
    model, scores = zoo[name]().eval(), []
    for loss in "cross_entropy", "mse_loss", "binary_cross_entropy_with_logits", "softplus", "minimum":
        plain = getattr(kiln, loss)
        monkeypatch.setattr(kiln, loss, lambda x, *args, f=plain, **kwargs: scores.append(x) or f(x, *args, **kwargs))

    def with_scores(*inputs):
        scores.clear()
        has_flat_targets = name in ("llama", "lstm")
        return model(*(x.flatten() if i == 1 and has_flat_targets else x for i, x in enumerate(inputs))), *scores

    example, other = ([kiln.tensor(x) for x in zoo_inputs(name, model, batch)] for batch in (2, 3))
    export(with_scores, example, module=model, dynamic_axes=ZOO_AXES.get(name)).check(with_scores, *other)


def test_the_examples(tmp_path):
    names = programs.run("export_examples", tmp_path).split()
    assert {"mlp", "cnn", "resnet9", "gpt", "gpt2", "toy", "unet", "forecaster", "motion", "table"} <= set(names)
    for name in names:
        arrays = {key: x.numpy() for key, x in kiln.io.load(tmp_path / f"{name}.safetensors").items()}
        exported = Exported(tmp_path / f"{name}.onnx")
        (got,) = exported.run(*(arrays[f"input_{i}"] for i in range(len(arrays) - 1)))
        assert_agree(got, arrays["output"])
