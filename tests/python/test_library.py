"""Loading a library of ops, and calling them by name."""

import shutil
from pathlib import Path

import kiln
import numpy as np
import pytest

X = np.array([[3.0, 4.0], [0.0, -2.0]])


def library(name):
    path = Path(kiln.__file__).parents[2] / "lib" / f"lib{name}.so"
    if not path.exists():
        pytest.skip(f"needs {path.name} in kiln's build folder")
    return path


@pytest.fixture
def ops():
    return kiln.load_library(library("custom_ops"))


def test_loaded_ops_run_differentiate_and_compile(ops, device):
    assert list(ops) == ["squareplus", "unit_rows"]
    x = kiln.tensor(X).to(device).requires_grad_()
    for run in (ops["squareplus"], kiln.compile(kiln.Op("squareplus"))):
        np.testing.assert_allclose(run(x).detach().cpu().numpy(), (X + np.sqrt(X * X + 4)) / 2)
    assert kiln.gradcheck(ops["squareplus"], x)
    report = kiln.check_op(ops["squareplus"], device=device, dtypes=["float32"])
    assert report, report


def test_attributes_go_by_keyword(ops):
    unit_rows, x = ops["unit_rows"], kiln.tensor(X)
    for attrs, eps in (({}, 1e-4), ({"eps": 11}, 11)):
        np.testing.assert_allclose(unit_rows(x, **attrs).numpy(), X / np.sqrt((X * X).sum(1, keepdims=True) + eps))
    samples = [kiln.Sample(x, eps=2.0)]
    report = kiln.check_op("unit_rows", device="cpu", samples=samples)
    assert (report.ok, report.samples) == (True, 1)
    for error, message, mistake in [
        (kiln.Error, 'no attribute "epsilon". It has: eps', lambda: unit_rows(x, epsilon=1)),
        (kiln.Error, "eps is negative", lambda: unit_rows(x, eps=-1)),
        (kiln.Error, "attributes by keyword", lambda: unit_rows(x, 0.5)),
        (TypeError, "eps must be a number", lambda: unit_rows(x, eps="small")),
        (kiln.Error, "name_attrs", lambda: ops["squareplus"](x, eps=1)),
    ]:
        with pytest.raises(error, match=message):
            mistake()


def test_an_elementwise_op_takes_numbers():
    assert kiln.Op("sub")(5, kiln.tensor(2)).item() == 3


def test_a_second_copy_is_refused(ops, tmp_path):
    copy = shutil.copy(library("custom_ops"), tmp_path)
    with pytest.raises(kiln.Error, match="squareplus: an op of this name is already defined"):
        kiln.load_library(copy)
    assert ops["squareplus"](kiln.tensor(0.0)).item() == 1


def test_a_refused_library_registers_nothing():
    before = [op.name for op in kiln.all_ops()]
    for _ in range(2):
        with pytest.raises(kiln.Error, match=r"(?s)sqrt: an op of this name.*misspelt: there is no such op"):
            kiln.load_library(library("clashing_ops"))
    assert [op.name for op in kiln.all_ops()] == before
    assert kiln.sqrt(kiln.tensor([1234321.0])).item() == 1111


def test_a_library_for_another_kiln_is_refused():
    with pytest.raises(kiln.Error, match=r"linked to \S*libother_kiln\.so, but this process uses \S*libkiln\.so"):
        kiln.load_library(library("ops_for_other_kiln"))


def test_a_file_that_is_no_library_is_refused(tmp_path):
    with pytest.raises(kiln.Error, match=r"absent\.so: No such file"):
        kiln.load_library(tmp_path / "absent.so")
    (tmp_path / "text.so").write_text("not a library\n" * 20)
    with pytest.raises(kiln.Error, match=r"text\.so: invalid ELF header"):
        kiln.load_library(tmp_path / "text.so")
