"""autograd.Function, and how gradcheck names a wrong one in a model."""

import gc
import threading
import weakref

import kiln
import numpy as np
import pytest
from kiln import nn
from kiln.autograd import Function
from kiln.autograd.function import once_differentiable


def function(forward, backward=None, name="Mine"):
    methods = {"forward": forward} | ({} if backward is None else {"backward": backward})
    return type(name, (Function,), {key: staticmethod(method) for key, method in methods.items()})


def leaf(*shape, device="cpu"):
    return kiln.randn(*shape, dtype=kiln.float64, device=device, requires_grad=True)


class ScaledExp(Function):
    """It saves an input, an output and a tensor that is neither, and gives outputs of each kind."""

    @staticmethod
    def forward(ctx, x, scale, power):
        assert not kiln.is_grad_enabled()
        y, signs = kiln.exp(x * power), x.sign()
        ctx.save_for_backward(scale, y, None, kiln.full_like(x, power))
        ctx.mark_non_differentiable(signs)
        return y * scale, "text", signs, y

    @staticmethod
    def backward(ctx, of_scaled, of_text, of_signs, of_y):
        scale, y, nothing, power = ctx.saved_tensors
        assert (nothing, of_text, of_signs.shape) == (None, None, y.shape)
        return (of_scaled * scale + of_y) * y * power, of_scaled * y if ctx.needs_input_grad[1] else None, None


def test_both_orders_are_right(device):
    inputs = leaf(2, 3, device=device), leaf(3, device=device), 0.5
    scaled, text, signs, y = ScaledExp.apply(*inputs)
    assert (scaled.requires_grad, text, signs.requires_grad, y.requires_grad) == (True, "text", False, True)
    assert kiln.autograd.gradcheck(lambda *args: ScaledExp.apply(*args)[::3], inputs)
    assert kiln.autograd.gradgradcheck(lambda *args: ScaledExp.apply(*args)[0], inputs)
    with kiln.no_grad():
        assert not ScaledExp.apply(*inputs)[0].requires_grad


def test_backward_is_told_what_is_wanted_and_what_arrived():
    seen = []

    def forward(ctx, a, b, fills):
        ctx.set_materialize_grads(fills)
        seen.append(ctx.needs_input_grad)
        return a + b, a - b

    def backward(ctx, first, second):
        seen.extend([ctx.needs_input_grad, second if second is None else second.tolist()])
        return first, None, None, None

    a, b = leaf(2), leaf(2)
    function(forward, backward).apply(a, b, True)[0].sum().backward()
    assert (a.grad.tolist(), b.grad) == ([1, 1], None)
    kiln.grad(function(forward, backward).apply(a, b, False)[0].sum(), a)
    assert seen == [(True, True, False)] * 2 + [[0, 0], (True, True, False), (True, False, False), None]


def test_an_argument_may_be_returned_or_written():
    class Reverse(Function):
        @staticmethod
        def forward(x):
            return x

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.factor = -len(inputs)

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    x = leaf(3)
    assert (kiln.grad(Reverse.apply(x).sum(), x)[0].tolist(), x.is_leaf) == ([-1] * 3, True)

    def exp_(ctx, x, calls):
        calls += 1
        ctx.mark_dirty(x.copy_(x.exp()))
        ctx.save_for_backward(x)
        return x

    def whole(x):
        y = x * 2
        function(exp_, lambda ctx, grad: (grad * ctx.saved_tensors[0], None)).apply(y[1:], kiln.zeros(()))
        return y

    assert kiln.gradcheck(whole, x)
    assert kiln.gradgradcheck(whole, x)


def test_it_may_use_numpy_and_a_tape_of_its_own():
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return kiln.tensor(np.sin(x.numpy()))

    @once_differentiable
    def backward(ctx, grad):
        return kiln.tensor(grad.numpy() * np.cos(ctx.saved_tensors[0].numpy()))

    x, sine = leaf(4), function(forward, backward).apply
    assert kiln.gradcheck(sine, x)
    (slope,) = kiln.grad(sine(x).sum(), x, create_graph=True)
    with pytest.raises(kiln.Error, match=r"Mine: .* once_differentiable"):
        kiln.grad((slope * x).sum(), x)

    def inner(ctx, x):
        with kiln.enable_grad():
            x = x.detach().requires_grad_()
            ctx.save_for_backward(x, y := x.tanh())
        return y.detach()

    outer = function(inner, lambda ctx, grad: kiln.grad(*ctx.saved_tensors[::-1], grad, retain_graph=True))
    assert kiln.gradcheck(outer.apply, x)


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda ctx, g: g, kiln.Error, "Mine: .* each of the 2 arguments of forward, but returned 1"),
        (lambda ctx, g: (g, None, g), kiln.Error, "but returned 3"),
        (lambda ctx, g: (g, g), kiln.Error, "argument 1, which is not a tensor"),
        (lambda ctx, g: (g.T, None), kiln.Error, r"shape \[3, 2\] for argument 0, whose shape is \[2, 3\]"),
        (lambda ctx, g: (g[0], None), kiln.Error, r"shape \[3\] for argument 0"),
        (lambda ctx, g: (g.long(), None), kiln.Error, "Mine: its backward rule gave i64"),
        (lambda ctx, g: (g.numpy(), None), TypeError, "gradient 0 must be a Tensor or None, but is a ndarray"),
        (lambda ctx, g: 1 / 0, ZeroDivisionError, "division"),
        (None, kiln.Error, "Mine: has no backward rule"),
    ],
)
def test_a_faulty_backward_is_an_error(backward, error, message):
    x = leaf(2, 3)
    with pytest.raises(error, match=message):
        function(lambda ctx, x, n: x * n, backward).apply(x, 2).sum().backward()
    assert (x.grad, kiln.is_grad_enabled()) == (None, True)


@pytest.mark.parametrize(
    ("forward", "error", "message"),
    [
        (lambda ctx, x: x.mul_(2), kiln.Error, "wrote into argument 0"),
        (lambda ctx, x: [x, x], TypeError, "output 0 is a list"),
        (lambda ctx, x: ctx.save_for_backward(x, 2), TypeError, "argument 1 is a int"),
        (lambda ctx, x: ctx.saved_tensors, kiln.Error, "only while backward runs"),
        (lambda ctx, x: ctx.mark_non_differentiable(x) or x * 2, kiln.Error, "does not return"),
        (lambda ctx, x: ctx.mark_dirty(x) or x * 2, kiln.Error, "also returns"),
    ],
)
def test_a_faulty_forward_is_an_error(forward, error, message):
    with pytest.raises(error, match=message):
        function(forward).apply(leaf(2) * 1)
    assert kiln.is_grad_enabled()


def test_no_gradient_is_lost_without_a_word():
    with pytest.raises(kiln.Error, match="argument 0 holds a tensor"):
        function(lambda ctx, tensors: tensors[0]).apply([leaf(2)])
    scale = leaf(2) * 1
    y = ScaledExp.apply(leaf(2), scale, 1)[0].sum()
    y.backward(retain_graph=True)
    scale += 1
    with pytest.raises(kiln.Error, match=r"ScaledExp: .* written in place"):
        y.backward()


def test_memory_is_freed_without_the_collector():
    contexts = []

    def forward(ctx, x):
        contexts.append(weakref.ref(ctx))
        ctx.output = x * 2
        ctx.save_for_backward(ctx.output, kiln.zeros(1 << 18))
        return ctx.output

    double, x = function(forward, lambda ctx, grad: grad * 2).apply, leaf(2)
    gc.collect()
    gc.disable()
    try:
        before = kiln.memory_stats("cpu").allocated_bytes
        y = double(x)
        assert kiln.memory_stats("cpu").allocated_bytes >= before + (1 << 20)
        y.sum().backward()
        assert kiln.memory_stats("cpu").allocated_bytes < before + (1 << 20)
        with pytest.raises(kiln.Error, match="retain_graph"):
            y.sum().backward()
        del y
        assert contexts[0]() is None
    finally:
        gc.enable()


def test_a_long_chain_and_several_threads():
    step = function(lambda ctx, x: x + 1, lambda ctx, grad: grad).apply
    compiled, results = kiln.compile(lambda x: step(x * 2)), []

    def work():
        y = x = leaf(2)
        for i in range(1000):
            y = compiled(y) / 2 if i % 100 == 0 else step(y)
        results.append(kiln.grad(y.sum(), x)[0].tolist())

    threads = [threading.Thread(target=work, daemon=True) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert results == [[1, 1]] * 3


@pytest.mark.parametrize("way", ["whole", "fixed", "forward_only", "checkpoint"])
def test_it_runs_in_a_compiled_step_and_under_checkpoint(way, device):
    scale = leaf(5, device=device)

    def loss(x):
        return ScaledExp.apply(x.tanh(), scale, 0.5)[0].square().sum()

    def gradient(x, forward=loss):
        return kiln.grad(forward(x), scale)[0]

    compiled_loss = kiln.compile(loss)
    step = {
        "whole": kiln.compile(gradient),
        "fixed": kiln.compile(gradient, fixed=True),
        "forward_only": lambda x: gradient(x, compiled_loss),
        "checkpoint": lambda x: gradient(x, lambda x: nn.checkpoint(loss, x)),
    }[way]
    for _ in range(3):
        x = leaf(4, 5, device=device).detach()
        assert step(x).allclose(2 * scale * x.tanh().exp().sum(0))


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear, self.factor = nn.Linear(3, 3), factor

    def forward(self, x):
        def forward(ctx, x):
            ctx.save_for_backward(x, x.cos())
            return x.sin()

        wave = function(forward, lambda ctx, grad: grad * ctx.saved_tensors[1] * self.factor, "Wave")
        return x + wave.apply(self.linear(x))


def test_gradcheck_names_the_op_and_the_module(device):
    model = nn.Sequential(Block(1), nn.Sequential(nn.ReLU(), Block(0.5)), Block(1)).to(device)
    x = kiln.randn(2, 3, device=device)
    report = kiln.gradcheck(model, x)
    assert [(culprit.op, culprit.module) for culprit in report.culprits] == [("Wave", "1.1")]
    assert "to blame: Wave in 1.1: its backward rule gives 0.5 times" in report.text
    assert kiln.gradcheck(model[0], x).culprits == []
    second = kiln.gradgradcheck(model[0], x)  # the saved cosine is neither an input nor an output
    assert [(culprit.op, culprit.module) for culprit in second.culprits] == [("Wave", "0")]
