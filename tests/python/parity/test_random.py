"""Random ops give other numbers than PyTorch's, from the same distributions."""

import math
from collections.abc import Callable
from typing import Any

import kiln
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from .compare import assert_close, assert_same_distribution, dtype_name, values

N = 20000
WEIGHTS = [[0.1, 0.0, 2.0, 0.7, 1.2]]


def functional(lib: Any) -> Any:
    return F if lib is torch else kiln


def images(lib: Any, device: str) -> Any:
    return lib.arange(1.0, 7.0, device=device).view(1, 1, 2, 3).expand(N, 1, 2, 3)


def flipped(lib: Any, device: str) -> Any:
    x = images(lib, device)
    if lib is kiln:
        return kiln.random_horizontal_flip(x, p=0.3)
    return torch.where(torch.rand(N, 1, 1, 1) < 0.3, x.flip(3), x)


def cropped(lib: Any, device: str) -> Any:
    x = images(lib, device)
    if lib is kiln:
        return kiln.random_crop(x, (2, 2), padding=1, fill=9)
    windows = F.pad(x[0, 0], [1] * 4, value=9).unfold(0, 2, 1).unfold(1, 2, 1).flatten(0, 1)
    return windows[torch.randint(len(windows), [N]), None]


def attended(lib: Any, device: str) -> Any:
    """Sums of eighths, which no rounding changes."""
    zeros, value = lib.zeros(N, 4, 1, device=device), lib.arange(4.0, device=device).view(1, 4, 1)
    return functional(lib).scaled_dot_product_attention(zeros[:, :1], zeros, value, dropout_p=0.5)


def drawn(replacement: bool) -> Callable[[Any, str], Any]:
    return lambda lib, device: lib.multinomial(lib.tensor(WEIGHTS, device=device).expand(N, 5), 3, replacement)


# Each gives rows that are independent samples.
SAMPLES: dict[str, Callable[[Any, str], Any]] = {
    "rand": lambda lib, device: lib.rand(N, 2, device=device),
    "rand float64": lambda lib, device: lib.rand(N, 2, dtype=lib.float64, device=device),
    "randn": lambda lib, device: lib.randn(N, 2, device=device),
    "randn bfloat16": lambda lib, device: lib.randn(N, 2, dtype=lib.bfloat16, device=device),
    "rand_like": lambda lib, device: lib.rand_like(lib.empty(N, 2, dtype=lib.float16, device=device)),
    "randn_like": lambda lib, device: lib.randn_like(lib.empty(N, 2, dtype=lib.float64, device=device)),
    "randint": lambda lib, device: lib.randint(-3, 4, [N, 2], device=device),
    "randint from 0": lambda lib, device: lib.randint(1 << 40, [N, 2], device=device),
    "randperm": lambda lib, device: lib.stack([lib.randperm(4, device=device) for _ in range(2000)]),
    "multinomial": drawn(replacement=False),
    "multinomial with replacement": drawn(replacement=True),
    "dropout": lambda lib, device: functional(lib).dropout(lib.ones(N, 3, device=device), 0.75),
    "dropout2d": lambda lib, device: functional(lib).dropout2d(lib.ones(N, 2, 1, 2, device=device), 0.75),
    "random_horizontal_flip": flipped,
    "random_crop": cropped,
    "scaled_dot_product_attention": attended,
}
RANDOM_OPS = {name.split()[0] for name in SAMPLES}


@pytest.mark.parametrize("name", SAMPLES)
def test_distribution(name: str, device: str) -> None:
    kiln.manual_seed(1)
    torch.manual_seed(1)
    ours, theirs = SAMPLES[name](kiln, device), SAMPLES[name](torch, "cpu")
    assert (tuple(ours.shape), dtype_name(ours)) == (tuple(theirs.shape), dtype_name(theirs))
    a, b = (values(x).reshape(x.shape[0], -1) for x in (ours, theirs))
    for column in range(a.shape[1]):
        assert_same_distribution(a[:, column], b[:, column], f"column {column}")
    mix = math.pi ** np.arange(a.shape[1])  # shows how the columns depend on one another
    assert_same_distribution((a * mix).sum(1), (b * mix).sum(1), "the columns together")


def test_dropout_gradient_follows_the_mask(device: str) -> None:
    x = kiln.ones(1000, device=device, requires_grad=True)
    y = kiln.dropout(x, 0.3)
    y.sum().backward()
    assert_close(x.grad, y, 1e-6)
