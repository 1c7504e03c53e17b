"""Exports a model, has ONNX check the file, and compares what onnxruntime computes with what kiln does."""

import kiln
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
needs_onnx = pytest.mark.skipif(not kiln.has_onnx(), reason="kiln was built without ONNX")


def flat(value):
    if isinstance(value, dict):
        return flat(list(value.values()))
    if isinstance(value, (tuple, list)):
        return [x for part in value for x in flat(part)]
    return [value] if isinstance(value, kiln.Tensor) else []


def array(x):
    return np.array((x.float() if x.dtype is kiln.bfloat16 else x).detach().cpu().numpy(), order="C")


def assert_agree(got, expected, tolerance=1e-4):
    """Within the tolerance of the largest finite value, or of 1. Where kiln gives NaN, ONNX leaves the result open."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected)
        return
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    is_open = np.isnan(expected)
    np.testing.assert_allclose(got[~is_open], expected[~is_open], rtol=0, atol=tolerance * scale)


class Exported:
    def __init__(self, path):
        onnx.checker.check_model(str(path), full_check=True)
        self.proto = onnx.load(str(path))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def run(self, *arrays):
        return self.session.run(None, {port.name: x for port, x in zip(self.proto.graph.input, arrays, strict=True)})

    def check(self, model, *inputs, tolerance=1e-4):
        got = self.run(*map(array, flat(inputs)))
        expected = flat(model(*inputs))
        assert len(got) == len(expected) > 0
        for ours, wanted in zip(got, expected, strict=True):
            assert_agree(ours, array(wanted), tolerance)

    def sizes(self):
        ports = [*self.proto.graph.input, *self.proto.graph.output]
        return {port.name: [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports}

    def op_types(self):
        return [node.op_type for node in self.proto.graph.node]


@pytest.fixture
def export(tmp_path):
    """As `export_onnx`, without the path."""

    def run(model, inputs, **options):
        kiln.export_onnx(model, inputs, tmp_path / "model.onnx", **options)
        return Exported(tmp_path / "model.onnx")

    kiln.manual_seed(0)
    return run
