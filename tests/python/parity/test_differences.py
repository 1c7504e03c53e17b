"""The deliberate differences of docs/from-pytorch.md: what kiln gives, and what PyTorch gives instead."""

from collections.abc import Callable
from math import inf, nan
from typing import Any

import kiln
import numpy as np
import pytest
import torch

from .compare import dtype_name, full_precision  # noqa: F401

REFUSED = "an error"


class Library:
    """One of the two, with the functions of torch.nn.functional at its top level, on a device."""

    def __init__(self, module: Any, device: str) -> None:
        self.module, self.device = module, device

    def __getattr__(self, name: str) -> Any:
        is_functional = self.module is torch and hasattr(torch.nn.functional, name)
        return getattr(torch.nn.functional if is_functional else self.module, name)

    def __call__(self, data: Any, dtype: str = "") -> Any:
        return self.module.tensor(data, dtype=getattr(self.module, dtype, None), device=self.device)

    def gradient(self, function: Callable[[Any], Any], data: Any) -> Any:
        x = self(data).requires_grad_()
        function(x).sum().backward()
        return x.grad


def write_twice(t: Library, values: Any) -> Any:
    buffer = t([0.0])
    buffer[t([0, 0])] = values
    return buffer


def write_through_a_piece(t: Library) -> Any:
    y = t([1.0, 2.0]).requires_grad_() * 2
    y.unbind()[0].add_(1)
    return y


def unscale_twice(t: Library) -> Any:
    weight = t([1.0]).requires_grad_()
    scaler = (kiln.optim if t.module is kiln else torch).GradScaler(t.device)
    optimizer = t.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    scaler.unscale_(optimizer)
    return weight.grad


def masked_causal_attention(t: Library) -> Any:
    zeros, mask = t([[0.0], [0.0]]), t([[True, True], [False, True]])
    return t.scaled_dot_product_attention(zeros, zeros, t([[1.0], [3.0]]), mask, is_causal=True)


DIFFERENCES: dict[str, tuple[Callable[[Library], Any], Any, Any]] = {
    "sqrt at 0": (lambda t: t.gradient(lambda x: x.sqrt() * 0, [0.0]), [0], [nan]),
    "no target counts": (lambda t: t.cross_entropy(t([[1.0, 2.0]]), t([-100])), 0, nan),
    "weights sum to 0": (lambda t: t.nll_loss(t([[1.0, 2.0]]), t([0]), t([0.0, 1.0])), 0, nan),
    "ignored NaN": (lambda t: t.gradient(lambda x: t.cross_entropy(x, t([-100])), [[nan]]), [[0]], [[nan]]),
    "logsumexp of -inf": (lambda t: t.gradient(lambda x: x.logsumexp(0), [-inf, -inf]), [0, 0], [nan, nan]),
    "certain logits": (lambda t: t.binary_cross_entropy_with_logits(t([-inf, inf]), t([0.0, 1.0])), 0, nan),
    "flattening a vector": (lambda t: (x := t([1.0])).flatten() is x, False, True),
    "max of NaN": (lambda t: t.gradient(lambda x: x.max(), [1, nan]), [nan, nan], [0, 1]),
    "bounds meet": (lambda t: t.gradient(lambda low: t([0.0]).clamp(low, t([1.0])), [1.0]), [1], [0]),
    "integer out of range": (lambda t: t([253], "uint8") == -3, [False], [True]),
    "operand is not rounded": (lambda t: t([256], "bfloat16") == t([257]), [False], [True]),
    "any of uint8": (lambda t: dtype_name(t([2], "uint8").any()), "bool", "uint8"),
    "any over no dimension": (lambda t: t([True, False]).any([]), True, [True, False]),
    "subtracting bools": (lambda t: 1 - t([True]), [0], REFUSED),
    "silu of integers": (lambda t: t.silu(t([0])), [0], REFUSED),
    "integer product": (lambda t: t([2]) @ t([3]), REFUSED, 6),
    "integer pooling": (lambda t: t.max_pool2d(t([[[2]]]), 1), REFUSED, [[[2]]]),
    "uint8 mask": (lambda t: t([1, 2])[t([0, 1], "uint8")], REFUSED, [2]),
    "impossible class": (lambda t: t.cross_entropy(t([[0, -inf]]), t([[1.0, 0.0]])), 0, nan),
    "impossible in both": (lambda t: t.kl_div(t([0, -inf]), t([1.0, 0.0])), 0, nan),
    "probability of 2": (lambda t: t.binary_cross_entropy(t([2.0]), t([1.0])), nan, REFUSED),
    "mse_loss broadcast": (lambda t: t.mse_loss(t([[1.0], [3.0]]), t([1.0, 3.0])), REFUSED, 2),
    "l1_loss broadcast": (lambda t: t.l1_loss(t([[1.0], [3.0]]), t([1.0, 3.0])), REFUSED, 1),
    "masked_fill broadcast": (lambda t: t([1]).masked_fill(t([True, False]), 2), REFUSED, [2, 1]),
    "masked_fill overflow": (lambda t: t([1], "float16").masked_fill(t([True]), -1e9), [-inf], REFUSED),
    "norm of order 0": (lambda t: t([3.0, 0.0]).norm(0), REFUSED, 1),
    "momentum of 2": (lambda t: t.batch_norm(t([[1.0], [1.0]]), None, None, None, None, True, 2), REFUSED, [[0], [0]]),
    "too few classes": (lambda t: t.multinomial(t([1.0, 0.0]), 2), REFUSED, [0, 1]),
    "reflecting a vector": (lambda t: t.pad(t([1.0, 2.0]), [1, 0], "reflect"), [2, 1, 2], REFUSED),
    "mask and is_causal": (masked_causal_attention, [[1], [3]], REFUSED),
    "clone's layout": (lambda t: t([[1, 2], [3, 4]]).t().clone().stride(), [2, 1], [1, 2]),
    "a repeated index": (lambda t: t.gradient(lambda values: write_twice(t, values), [1.0, 2.0]), [0, 1], [1, 1]),
    "writing through unbind": (write_through_a_piece, [3, 4], REFUSED),
    "remainder by 0": (lambda t: t([5]) % t([0]), [0], REFUSED),
    "unscaling twice": (unscale_twice, [1], REFUSED),
}


def outcome(function: Callable[[Library], Any], library: Library) -> Any:
    try:
        result = function(library)
        return np.array(result.tolist() if hasattr(result, "tolist") else result).tolist()
    except RuntimeError:
        return REFUSED


@pytest.mark.parametrize("name", DIFFERENCES)
def test_difference(name: str, device: str) -> None:
    function, ours, theirs = DIFFERENCES[name]
    np.testing.assert_equal(outcome(function, Library(kiln, device)), ours)
    np.testing.assert_equal(outcome(function, Library(torch, "cpu")), theirs)
