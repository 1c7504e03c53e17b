"""Narrow dtypes and values at the ends of their range, against PyTorch in float64; and which calls share hooks."""

from math import inf, log

import kiln
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from .compare import full_precision  # noqa: F401
from .test_differences import Library

# Each takes x and y of shape [2, 4, 3], and is held to one rounding in its value and in both gradients.
COMPOSED = {
    "std": lambda t, x, y: x.std(1),
    "std of all": lambda t, x, y: x.std(correction=0, keepdim=True),
    "var": lambda t, x, y: x.var((0, 2)),
    "norm": lambda t, x, y: x.norm(2, 1),
    "norm of order 3": lambda t, x, y: x.norm(3, 1),
    "norm of order 20": lambda t, x, y: x.norm(20, 1),
    "add": lambda t, x, y: x.add(y, alpha=0.3),
    "sub": lambda t, x, y: x.sub(y, alpha=3),
    "div": lambda t, x, y: x / y,
    "reciprocal": lambda t, x, y: x**-1,
    "cube": lambda t, x, y: x**3,
    "sin": lambda t, x, y: x.sin(),
    "cos": lambda t, x, y: x.cos(),
    "mse_loss": lambda t, x, y: t.mse_loss(x, y),
    "group_norm": lambda t, x, y: t.group_norm(x, 2, y[0, :, 0], y[1, :, 0]),
}
ROUNDOFF = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


def results(t, function, arrays, dtype, upstream_scale):
    x, y = (t(array, dtype).requires_grad_() for array in arrays)
    out = function(t, x, y)
    upstream = (np.arange(out.numel()).reshape(out.shape) % 7 + 1) * upstream_scale
    out.backward(t(upstream, dtype))
    return [each.detach().double().cpu().numpy() for each in (out, x.grad, y.grad) if each is not None]


@pytest.mark.parametrize("dtype", ROUNDOFF)
@pytest.mark.parametrize("name", COMPOSED)
def test_16_bits_are_rounded_once(name, dtype, device):
    for seed, (scale, upstream_scale) in enumerate([(1, 1), (300, 2.0**-6), (1e-3, 2.0**-10), (1e-4, 1), (1e4, 64)]):
        values = np.random.default_rng(seed).normal(0, scale, (2, 2, 4, 3))
        arrays = kiln.tensor(values, dtype=dtype).double().numpy()
        wanted = results(Library(torch, "cpu"), COMPOSED[name], arrays, "float64", upstream_scale)
        actual = results(Library(kiln, device), COMPOSED[name], arrays, dtype, upstream_scale)
        for ours, theirs in zip(actual, wanted, strict=True):
            fits = np.abs(theirs) < (65504 if dtype == "float16" else inf)
            noise = 2.0**-25 + 2e-6 * np.abs(theirs[fits]).max(initial=0)  # of float16's least value, and of float32
            assert_allclose(ours[fits], theirs[fits], ROUNDOFF[dtype], noise, err_msg=f"at a scale of {scale}")


def test_a_transposed_convolution_rounds_after_its_bias():
    x, bias = kiln.full((1, 1, 1, 1), 300.0).half(), kiln.tensor([-60000.0]).half()
    assert kiln.conv_transpose2d(x, x, bias).item() == 30000


@pytest.mark.parametrize("size", [1e-36, 1e-25, 1e25, 1e38])
def test_std_where_the_variance_does_not_fit(size, device):
    x = kiln.tensor([[size, -size] * 2, [1, -1] * 2], device=device, requires_grad=True)
    x.std(1).sum().backward()
    assert_allclose(x.std(1).numpy(), np.array([size, 1]) * (4 / 3) ** 0.5, 1e-6)
    assert_allclose(x.grad.numpy(), np.array([[1, -1] * 2] * 2) / 12**0.5, 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("boost", [None, 2.0])
def test_binary_cross_entropy_of_infinite_logits(dtype, boost, device):
    def leaf(values):
        return kiln.tensor(values, dtype=dtype, device=device, requires_grad=True)

    x, target = leaf([-inf, inf, -inf, inf, -inf, inf]), leaf([0, 1, 1, 0, 1, 0.5])
    weight, pos_weight = leaf([1, 1, 1, 1, 0, 0]), boost and leaf([boost] * 6)
    losses = kiln.binary_cross_entropy_with_logits(x, target, weight, reduction="none", pos_weight=pos_weight)
    losses.sum().backward()
    assert_array_equal(losses.numpy(), [0, 0, inf, inf, 0, 0])
    assert_array_equal(x.grad.numpy(), [0, 0, -(boost or 1), 1, 0, 0])
    assert_array_equal(target.grad.numpy(), [inf, -inf, inf, -inf, 0, 0])
    if boost:
        assert_array_equal(pos_weight.grad.numpy(), [0, 0, inf, 0, 0, 0])


def test_a_class_that_is_ruled_out(device):
    x = kiln.tensor([[0, -inf, 0]], device=device, requires_grad=True)
    first = kiln.tensor([0], device=device)
    losses = kiln.cross_entropy(x, first), kiln.nll_loss(x.log_softmax(1), first), -x.softmax(1)[0, 0].log()
    for loss in (*losses, x.logsumexp(1)[0] - x[0, 0]):
        assert_allclose(loss.item(), log(2), 1e-6)
        assert_allclose(kiln.grad(loss, x)[0].numpy(), [[-0.5, 0, 0.5]], 1e-6)


CHANGE_NOTHING = [
    "x.squeeze()", "x.squeeze(0)", "x.squeeze((0, 1))", "x.squeeze(())", "x.expand(2, 3)", "x.expand(-1, -1)",
    "x.expand_as(x)", "x.view(2, 3)", "x.view_as(x)", "x.reshape(2, 3)", "x.permute(0, 1)", "x.transpose(1, 1)",
    "x.unflatten(1, [3])", "x.narrow(0, 0, 2)", "x[:]", "x[...]", "x[()]", "x[:, :]", "x[0:9]", "x.split(2)[0]",
    "x.chunk(1)[0]", "x.clone()", "x.flip(())", "x.tril(3)", "x.pow(1)", "x.add(0)", "t.cat([x])", "t.pad(x, [0, 0])",
    "x.contiguous()", "x.float()", "x.to(x.dtype)", "x.to(copy=True)", "x.sum_to_size(2, 3)", "t.dropout(x, 0.0)",
    "+x", "t.dropout(x, training=False)", "t.as_tensor(x)",
]  # fmt: skip


@pytest.mark.parametrize("call", CHANGE_NOTHING)
def test_a_call_that_changes_nothing_shares_hooks_as_in_pytorch(call, device):
    def gradient(t):
        leaf = t([[1.0] * 3] * 2).requires_grad_()
        x = leaf * 1
        result = eval(call, {"x": x, "t": t})
        result.register_hook(lambda gradient: gradient * 0)
        (result + x).sum().backward()
        return leaf.grad.tolist()

    assert gradient(Library(kiln, device)) == gradient(Library(torch, "cpu"))
