"""The benchmark's five models, made small, trained for 50 steps in both libraries from the same weights."""

import functools
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kiln
import numpy as np
import pytest
import torch

from .compare import full_precision, values  # noqa: F401

sys.path.append(str(Path(__file__).parents[3] / "bench" / "peer"))
peer: Any = importlib.import_module("torch_train")
STEPS, BATCHES = 50, 10
RULE = {"lr": 1e-3, "weight_decay": 0.01}


def small_cnn() -> Any:
    model = peer.cnn()
    model[7] = torch.nn.Linear(64 * 2 * 2, 128)
    model[5].p = model[9].p = 0.0
    return model


def small_mlp() -> Any:
    model = peer.mlp()
    model[0], model[2] = torch.nn.Linear(48, 32), torch.nn.Linear(32, 256)
    return model


WORKLOADS: dict[str, tuple[Callable[[], Any], list[int]]] = {
    "mlp": (small_mlp, [32, 48]),
    "cnn": (small_cnn, [4, 1, 8, 8]),
    "gpt-tiny": (lambda: peer.Gpt(1, 32, 1, 16), [4, 16]),
    "gpt": (lambda: peer.Gpt(2, 64, 2, 12), [2, 12]),
    "resnet9": (lambda: peer.resnet9(3, 2), [4, 3, 32, 32]),
}


class Twin(kiln.nn.Module):
    """Holds kiln's forms of a PyTorch module's children, under their names."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        for name, child in module.named_children():
            setattr(self, name, twin(child))


class Residual(Twin):
    def forward(self, x: Any) -> Any:
        return x + self.body(x)


class Block(Twin):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.heads = module.heads

    def forward(self, x: Any) -> Any:
        batch, length, width = x.shape
        q, k, v = kiln.unbind(self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4))
        mixed = kiln.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(kiln.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt(Twin):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.register_buffer("positions", kiln.zeros(*module.positions.shape))

    def forward(self, tokens: Any) -> Any:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.positions))).flatten(0, 1)


def twin(m: Any) -> Any:
    nn = kiln.nn
    makers: dict[str, Callable[[], Any]] = {
        "Residual": lambda: Residual(m),
        "Block": lambda: Block(m),
        "Gpt": lambda: Gpt(m),
        "Sequential": lambda: nn.Sequential(*map(twin, m)),
        "Linear": lambda: nn.Linear(m.in_features, m.out_features, bias=m.bias is not None),
        "Conv2d": lambda: nn.Conv2d(m.in_channels, m.out_channels, 3, padding=m.padding, bias=m.bias is not None),
        "Embedding": lambda: nn.Embedding(*m.weight.shape),
        "BatchNorm2d": lambda: nn.BatchNorm2d(m.num_features),
        "LayerNorm": lambda: nn.LayerNorm(m.normalized_shape),
        "MaxPool2d": lambda: nn.MaxPool2d(m.kernel_size),
        "Dropout": lambda: nn.Dropout(m.p),
        "ReLU": nn.ReLU,
        "Flatten": nn.Flatten,
    }
    return makers[type(m).__name__]()


class Reference:
    """PyTorch's run, in f64."""

    def __init__(self, name: str) -> None:
        make, shape = WORKLOADS[name]
        torch.manual_seed(0)
        self.model = make().double()
        if name.startswith("gpt"):
            tokens = torch.randint(peer.VOCABULARY, [BATCHES, 2, *shape])
            self.batches = [(x, y.flatten()) for x, y in tokens]
        else:
            self.batches = [(torch.randn(shape).double(), torch.randint(10, shape[:1])) for _ in range(BATCHES)]
        self.start = {key: x.numpy().copy() for key, x in self.model.state_dict().items()}
        optimizer = torch.optim.AdamW(self.model.parameters(), **RULE, fused=True)
        self.losses = []
        for i in range(STEPS):
            x, y = self.batches[i % BATCHES]
            optimizer.zero_grad()
            loss: Any = torch.nn.functional.cross_entropy(self.model(x), y)
            loss.backward()
            optimizer.step()
            self.losses.append(loss.item())


reference = functools.cache(Reference)


def errors(name: str, device: str, dtype: str, compiled: bool, **fault: Any) -> tuple[float, float]:
    """Trains in kiln. Gives the largest error of a loss, and the weights' error as a share of the way that they moved:
    in f64 that of the worst tensor, else of all as one, because Adam blows rounding up where a gradient is truly 0."""
    theirs = reference(name)
    stored = kiln.float64 if dtype == "float64" else kiln.float32
    model = twin(theirs.model).to(stored).to(device)
    model.load_state_dict({key: kiln.tensor(x) for key, x in theirs.start.items()})
    optimizer = kiln.optim.AdamW(model.parameters(), **RULE | fault)

    def place(x: Any) -> Any:
        ours = kiln.tensor(x.numpy()).to(device)
        ours = ours.to(stored) if x.is_floating_point() else ours
        return kiln.to_channels_last(ours) if x.dim() == 4 else ours

    def step(x: Any, y: Any) -> Any:
        optimizer.zero_grad()
        with kiln.autocast(kiln.bfloat16, enabled=dtype == "bfloat16"):
            loss = kiln.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    run = kiln.compile(step) if compiled else step
    batches = [(place(x), place(y)) for x, y in theirs.batches]
    losses = np.array([run(*batches[i % BATCHES]).item() for i in range(STEPS)])
    ours, end = model.state_dict(), theirs.model.state_dict()
    assert list(ours) == list(end)
    trained = [key for key in end if key != "positions" and not key.endswith("num_batches_tracked")]
    off = np.array([np.linalg.norm(values(ours[key]) - values(end[key])) for key in trained])
    moved = np.array([np.linalg.norm(theirs.start[key] - values(end[key])) for key in trained])
    share = (off / moved).max() if dtype == "float64" else np.linalg.norm(off) / np.linalg.norm(moved)
    return np.abs(losses - theirs.losses).max(), share


# Of a loss, and of the weights.
TOLERANCES = {"float64": (1e-9, 1e-7), "float32": (0.03, 0.08), "bfloat16": (0.03, 0.08)}


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize("mode", ["float64 eager", "float64 compiled", "float32 compiled"])
def test_training_follows_pytorch(name: str, mode: str, device: str) -> None:
    dtype, how = mode.split()
    found = errors(name, device, dtype, compiled=how == "compiled")
    assert np.all(np.less(found, TOLERANCES[dtype])), found


def test_training_under_autocast_follows_pytorch(device: str) -> None:
    found = errors("gpt", device, "bfloat16", compiled=True)
    assert np.all(np.less(found, TOLERANCES["bfloat16"])), found


@pytest.mark.parametrize("fault", [{"weight_decay": 0.0099}, {"betas": (0.9, 0.9989)}, {"eps": 2e-8}], ids=str)
def test_a_slightly_wrong_rule_is_caught(fault: dict[str, Any], device: str) -> None:
    found = errors("mlp", device, "float64", compiled=False, **fault)
    assert np.all(np.greater(found, TOLERANCES["float64"])), found
