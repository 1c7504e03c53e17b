"""Names, modes, dtypes, errors and files."""

# ruff: noqa: F811

import subprocess
import sys

import kiln
import numpy as np
import pytest
from kiln import nn
from onnx_runs import array, export, needs_onnx, onnx  # noqa: F401
from test_library import library

pytestmark = needs_onnx


def small_cnn():
    body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2))
    model = nn.Sequential(body, nn.Dropout(0.5), nn.Flatten(), nn.Linear(36, 2))
    model(kiln.randn(8, 3, 8, 8) + 1)  # moves the running statistics
    return model


def test_a_module_is_exported_in_eval_mode_under_its_names_and_left_as_it_was(export):
    model = small_cnn()
    model[0][2].eval()
    x = kiln.randn(2, 3, 8, 8)
    before = {name: array(tensor) for name, tensor in model.state_dict().items()}
    modes, random_state = [each.training for each in model.modules()], kiln.random_state()
    exported = export(model, x)
    assert ([each.training for each in model.modules()], kiln.random_state()) == (modes, random_state)
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in exported.proto.graph.initializer}
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(array(tensor), before[name])
        if "num_batches" not in name:
            np.testing.assert_array_equal(stored[name], before[name])
    assert exported.sizes() == {"input": ["batch", 3, 8, 8], "output": ["batch", 2]}
    assert exported.op_types() == ["Conv", "BatchNormalization", "Relu", "MaxPool", "Reshape", "Gemm", "Identity"]
    exported.check(model.eval(), kiln.randn(5, 3, 8, 8))


def test_the_same_model_gives_the_same_bytes_compiled_or_not(tmp_path):
    model, x = small_cnn(), kiln.randn(2, 3, 8, 8)
    for i, each in enumerate([model, model.forward, kiln.compile(model), kiln.compile(model, fixed=True)]):
        kiln.export_onnx(each, x, tmp_path / f"{i}.onnx")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_a_function_that_calls_a_module_in_training_mode_is_refused(export):
    model, x = small_cnn(), kiln.randn(2, 3, 8, 8)
    with pytest.raises(kiln.Error, match=r"batch_norm \(in 0\.1\): cannot be exported in training mode"):
        export(lambda x: model(x), x)
    with pytest.raises(kiln.Error, match=r"dropout: cannot be exported: .* eval mode"):
        export(lambda x: kiln.dropout(x, 0.5), x)
    exported = export(lambda x: model(x / 255).softmax(1), x.byte(), module=model)
    exported.check(lambda x: model.eval()(x / 255).softmax(1), kiln.randint(256, (3, 3, 8, 8)).byte())


def test_devices_and_layouts(device, export):
    model = small_cnn().to(device).to_channels_last()
    exported = export(model, kiln.to_channels_last(kiln.randn(1, 3, 8, 8, device=device)))
    exported.check(model.eval().cpu(), kiln.randn(4, 3, 8, 8))


@pytest.mark.parametrize("dtype", [kiln.bfloat16, kiln.float16, kiln.float64])
def test_other_floating_dtypes(dtype, export):
    model, x = small_cnn().eval().to(dtype), kiln.randn(4, 3, 8, 8).to(dtype)
    exported = export(model, x[:2])
    exported.check(model, x, tolerance=1e-6 if dtype is kiln.float64 else 3e-2)
    if dtype is kiln.bfloat16:
        exported.check(model.float(), x.float())


def test_autocast_is_left_out_but_a_cast_rounds(export):
    model, x = small_cnn().eval(), kiln.randn(4, 3, 8, 8)
    with kiln.autocast(kiln.bfloat16):
        exported = export(model, x)
    exported.check(model, x)

    def attend(x):
        return kiln.scaled_dot_product_attention(x, x, x)

    with kiln.autocast(kiln.bfloat16):
        exported = export(attend, x)
    exported.check(attend, x)

    def rounded(x):
        return x.bfloat16().float() - x

    export(rounded, x).check(rounded, x, tolerance=0)


def test_inputs_and_outputs_in_containers_with_names(export):
    def model(pair, scale, more):
        return {"sum": pair[0] + pair[1] * scale, "none": None, "same": [pair[0], more["table"]]}

    def inputs(batch):
        return (kiln.randn(batch, 3), kiln.randn(batch, 1)), 2.5, {"table": kiln.randn(2, 7)}

    axes = {"a": {0: "rows"}, "table": {0: ""}, "sum": {0: "n"}}
    exported = export(model, inputs(2), input_names=["a", "b", "table"], output_names=["sum"], dynamic_axes=axes)
    assert exported.sizes() == {
        **{"a": ["rows", 3], "b": ["rows", 1], "table": [2, 7]},
        **{"sum": ["n", 3], "output_1": ["rows", 3], "output_2": [2, 7]},
    }
    exported.check(model, *inputs(5))


def test_a_weight_may_have_the_name_of_a_port_and_be_tied(export):
    model = nn.Module()
    model.output = model.twin = nn.Parameter(kiln.randn(3, 3))
    model.forward = lambda x: x @ model.output @ model.twin
    exported = export(model, kiln.randn(2, 3))
    assert [each.name for each in exported.proto.graph.initializer] == ["output_"]
    exported.check(model, kiln.randn(4, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_names": ["a", "b"]}, "input_names has 2 names, but the model has 1 input"),
        ({"output_names": ["input"]}, 'two inputs or outputs are named "input"'),
        ({"input_names": [""]}, "a name is empty"),
        ({"dynamic_axes": {"x": {1: "n"}}}, 'has "x", but the inputs and outputs are "input", "output"'),
        ({"dynamic_axes": {"input": {2: "n"}}}, r'dimension 2 of "input", which is \[2, 3\]'),
        ({"dynamic_axes": {"input": {0: "n", 1: "n"}}}, '"n" is 2 in one place, but 3'),
        ({"ranges": {"n": (1, 2)}}, "no dimension has that name"),
        ({"ranges": {"batch": (3, 9)}}, "is 3 to 9, but the example has 2"),
    ],
)
def test_bad_options(options, message, export):
    with pytest.raises(kiln.Error, match=f"^export_onnx: .*{message}"):
        export(kiln.exp, kiln.ones(2, 3), **options)


def test_bad_arguments(export):
    with pytest.raises(TypeError, match="must be kiln tensors"):
        export(kiln.exp, np.ones(3))
    with pytest.raises(kiln.Error, match="returns no tensor"):
        export(lambda x: None, kiln.ones(3))
    with pytest.raises(ZeroDivisionError):
        export(lambda x: x * (1 / 0), kiln.ones(3))


def test_an_interruption_is_not_taken_for_a_size_that_does_not_suit(export):
    def model(x):
        if len(x) > 5:
            raise KeyboardInterrupt
        return x

    with pytest.raises(KeyboardInterrupt):
        export(model, kiln.ones(2))


def test_a_custom_op_is_named_even_if_the_model_catches_the_error(export):
    kiln.load_library(library("custom_ops"))

    def model(x):
        try:
            return kiln.Op("squareplus")(x)
        except kiln.Error:
            return x

    with pytest.raises(kiln.Error, match=r"^export_onnx: squareplus: cannot be exported: ONNX has no such op"):
        export(model, kiln.ones(2))


class Stateful(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.register_buffer("total", kiln.ones(3))
        self.table, self.seen, self.change = None, [], change

    def forward(self, x):
        if self.table is None or len(self.table) < len(x):
            self.table = kiln.arange(len(x))[:, None]
        self.seen.append(x)
        self.last = x
        self.change(self, x)
        return x + self.total + self.table[: len(x)]


def test_what_a_module_keeps_is_put_back(export):
    model = Stateful(lambda model, x: None)
    exported = export(model, kiln.ones(2, 3))
    assert (model.table, model.seen, hasattr(model, "last")) == (None, [], False)
    exported.check(model, kiln.randn(6, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, x: model.total.add_(x[0]), "add: writes into total"),
        (lambda model, x: setattr(model, "total", model.total + x[0]), "reads and then replaces total"),
    ],
)
def test_state_is_refused_and_stays(change, message, export):
    model = Stateful(change)
    with pytest.raises(kiln.Error, match=f"{message}, but an ONNX model keeps nothing between runs"):
        export(model, kiln.ones(2, 3))
    assert (model.total.tolist(), model.training) == ([1, 1, 1], True)


def test_a_failure_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(kiln.Error, match="item"):
        kiln.export_onnx(lambda x: x * x.item(), kiln.ones(1), path)
    with pytest.raises(kiln.Error, match=r"the extension .pt promises another format"):
        kiln.export_onnx(kiln.exp, kiln.ones(1), tmp_path / "model.pt")
    with pytest.raises(kiln.Error, match=r"export_onnx: .*missing/model.onnx"):
        kiln.export_onnx(kiln.exp, kiln.ones(1), tmp_path / "missing/model.onnx")
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_kiln_may_be_loaded_after_other_copies_of_protobuf(tmp_path):
    """This process has loaded it before them."""
    script = """
import os, sys, numpy
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
import onnx, onnxruntime, kiln
kiln.export_onnx(kiln.neg, kiln.ones(2), sys.argv[1])
onnx.checker.check_model(sys.argv[1])
print(*onnxruntime.InferenceSession(sys.argv[1]).run(None, {"input": numpy.ones(3, "float32")}))
"""
    printed = subprocess.check_output([sys.executable, "-B", "-c", script, tmp_path / "model.onnx"], text=True)
    assert printed == "[-1. -1. -1.]\n"
