"""Each public op in onnxruntime, on the parity suite's cases. KILN_ONNX_CASES sets their number for each."""

# ruff: noqa: F811

import os
import re

import kiln
import numpy as np
import pytest
from onnx_runs import array, export, needs_onnx  # noqa: F401
from parity import test_ops as parity
from parity.compare import Run
from parity.draw import Draw

pytestmark = needs_onnx

CASES = int(os.environ.get("KILN_ONNX_CASES", "1"))
READ_ON_THE_HOST = ["equal", "allclose", "Tensor.item", "Tensor.tolist"]
# What some cases of these are refused for.
REFUSED = {"dropout": "eval mode", "dropout2d": "eval mode", "batch_norm": "training", "instance_norm": "writes into"}
REFUSED["Tensor.__setitem__"] = "no values"
REFUSED |= {"repeat_interleave": "a tensor of counts", "one_hot": "no values", "broadcast_shapes": "returns no tensor"}


class WithInputs(Run):
    """The call, on given tensors in place of its own."""

    def __init__(self, function, call, tensors):
        self.given = iter(tensors)
        super().__init__(kiln, function, call)

    def make(self, argument):
        if type(argument).__name__ != "Input":
            return super().make(argument)
        self.inputs.append(next(self.given).clone())
        return self.inputs[-1]


def valid_cases(name, count):
    """Gives functions of tensors, with examples. They return their inputs too, which they may have written."""
    for i in range(20 * count):
        draw = Draw(f"onnx {name} {i}", "float64" if i % 4 == 3 else "float32")
        draw.non_finite = draw.gradients = False
        call = parity.TABLE[name](draw)
        try:
            with kiln.no_grad():
                first = Run(kiln, parity.ours(name), call)
        except (kiln.Error, TypeError):
            continue
        has_16_bits = any(x.dtype in (kiln.bfloat16, kiln.float16) for x in first.inputs + first.outputs)
        if has_16_bits and name not in ("Tensor.half", "Tensor.bfloat16"):
            continue
        # ONNX's checker wants a k above 0, and onnxruntime drops an Expand to a constant size of 0.
        if name in ("topk", "sort", "argsort", "repeat") and first.outputs[0].numel() == 0:
            continue

        def function(*tensors, call=call):
            run = WithInputs(parity.ours(name), call, tensors)
            return run.outputs + run.inputs

        yield draw, function, first.inputs, call
        if (count := count - 1) == 0:
            return


def resized(draw, x, sizes):
    values = array(x)
    for dim, size in enumerate(x.shape):
        values = values.take(draw.numpy.integers(size, size=sizes[size]), dim) if size in sizes else values
    return kiln.tensor(values).to(x.dtype)


def check_at_other_sizes(export, draw, function, inputs):
    """Dimensions of one size share a name. The export may be refused, but must not be wrong."""
    names = [f"x{i}" for i in range(len(inputs))]
    axes = {
        port: {dim: f"n{n}" for dim, n in enumerate(x.shape) if n > 1} for port, x in zip(names, inputs, strict=True)
    }
    fixed = set()
    while True:
        axes = {port: {dim: n for dim, n in dims.items() if n not in fixed} for port, dims in axes.items()}
        try:
            exported = export(function, inputs, input_names=names, dynamic_axes=axes, dynamic_batch=False)
            break
        except kiln.Error as error:
            if "cannot vary" not in str(error):
                if not re.search("does other work|no usual formula", str(error)):
                    raise
                print(error)
                return
            fixed.add(str(error).split('"')[1])
    exported.check(function, *inputs)
    for _ in range(3):
        sizes = {int(n[1:]): draw.randint(2, 13) for dims in axes.values() for n in dims.values()}
        others = [resized(draw, x, sizes) for x in inputs]
        try:
            function(*others)
        except (kiln.Error, IndexError, ValueError):
            continue
        exported.check(function, *others)


@pytest.mark.parametrize("name", sorted(parity.TABLE.keys() - set(READ_ON_THE_HOST)))
def test_op(name, export):
    tried = 0
    for draw, function, inputs, call in valid_cases(name, CASES):
        print(name, call)  # shown on a failure
        tried += 1
        try:
            export(function, inputs, dynamic_batch=False).check(function, *inputs)
        except kiln.Error as error:
            if name not in REFUSED or REFUSED[name] not in str(error):
                raise
        else:
            check_at_other_sizes(export, draw, function, inputs)
    assert tried > 0


@pytest.mark.parametrize("name", READ_ON_THE_HOST)
def test_reading_values_on_the_host_is_refused(name, export):
    x = kiln.ones(1)
    with pytest.raises(kiln.Error, match=r"export_onnx: .*cannot be exported: a trace has no values"):
        export(lambda x: parity.ours(name)(*[x] * (1 if "." in name else 2)), x)


def test_infinities_of_masks_are_kept(export):
    def function(x):
        hidden = x.masked_fill(x < 0, -np.inf)
        return hidden.logsumexp(1), hidden[1:].softmax(1), hidden.amax(1), hidden.exp(), kiln.nan_to_num(hidden)

    x = kiln.tensor([[-1.0, -2.0, -3.0], [1.0, -1.0, 200.0]])
    export(function, x).check(function, x)


def test_small_arguments_keep_their_digits(export):
    x = kiln.tensor([1e-10, -1e-6, 1e-3, 0.019, 0.021, -0.3, 4.0])
    for got, function in zip(
        export(lambda x: (x.log1p(), x.expm1()), x).run(array(x)), (np.log1p, np.expm1), strict=True
    ):
        np.testing.assert_allclose(got, function(array(x).astype(np.float64)), rtol=2e-5)


ACTIVATIONS = "relu elu tanh sigmoid hardswish silu gelu mish softplus abs leaky_relu"


def test_a_model_may_return_its_derivatives(export):
    functions = [getattr(kiln, name) for name in ACTIVATIONS.split()]
    functions += [lambda x: x.softmax(1), lambda x: x.log_softmax(1)]
    functions += [lambda x: kiln.gelu(x, approximate="tanh"), lambda x: x.clamp(-1, 1), lambda x: x.exp().sqrt()]
    functions += [lambda x: kiln.layer_norm(x, [6]), lambda x: kiln.rms_norm(x, [6]), lambda x: kiln.group_norm(x, 2)]
    functions += [lambda x: x[:, 1::2].repeat(1, 2), lambda x: x[:, kiln.tensor([1, 1, 0, 5, 3, 1])]]

    def slopes(x):
        x = x.detach().requires_grad_()
        return [kiln.grad((f(x) * kiln.arange(6)).sum(), x)[0] for f in functions]

    export(slopes, kiln.randn(2, 6)).check(slopes, 2 * kiln.randn(5, 6))


def test_random_ops_have_their_distributions(export):
    def draws(weights):
        n = weights.shape[0]
        picks = kiln.multinomial(weights, 3, replacement=True), kiln.multinomial(weights, 2)
        return kiln.rand(n), kiln.randn(n), kiln.randint(3, 7, (n,)), kiln.randperm(n), *picks

    exported = export(draws, kiln.ones(2, 3))
    uniform, normal, whole, order, again, distinct = exported.run(np.tile(np.float32([1, 0, 3]), (20000, 1)))
    moments = [uniform.mean(), uniform.std(), normal.mean(), normal.std(), again.mean(), distinct[:, 0].mean()]
    assert moments == pytest.approx([0.5, 12**-0.5, 0, 1, 1.5, 1.5], abs=0.05)
    assert np.bincount(whole) / 20000 == pytest.approx([0, 0, 0, 0.25, 0.25, 0.25, 0.25], abs=0.03)
    assert sorted(order) == list(range(20000)) != list(order)
    assert (set(again.flat), set(distinct.sum(1))) == ({0, 2}, {2})
