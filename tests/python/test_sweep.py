"""That `./dev bench ops` covers every public op, and tells a wrong result. No time is judged."""

import importlib
import json
import sys
from pathlib import Path

import kiln
import pytest


@pytest.fixture
def sweep(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "bench/ops")
    monkeypatch.setattr(kiln, "set_allow_tf32", lambda allow: None)  # other tests share the process
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", True)
    return importlib.import_module("sweep")


def run(sweep, monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["sweep", "--device", "cpu", "--elements", "400", *map(str, flags)])
    with pytest.raises(SystemExit) as stop:
        sweep.main()
    return stop.value.code


def test_every_public_op_has_a_call_or_a_reason(sweep, monkeypatch):
    assert sweep.unswept() == set(), "add a call to bench/ops/calls.py"
    monkeypatch.setattr(kiln, "new_op", lambda x: x, raising=False)
    assert sweep.unswept() == {"new_op"}


def test_every_call_agrees_with_pytorch(sweep, monkeypatch, tmp_path, capsys):
    layouts = ["small", "images"]
    assert not run(sweep, monkeypatch, "--layouts", *layouts, "--json", tmp_path / "rows"), capsys.readouterr().out
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert {row["call"] for row in rows} == {call for name in layouts for call in sweep.LAYOUTS[name].calls}


@pytest.mark.parametrize("wrong", [lambda x: x.tanh(), lambda x: x.sin().detach() + (x - x.detach())])
def test_a_wrong_result_or_gradient_fails_the_run(sweep, monkeypatch, capsys, wrong):
    monkeypatch.setattr(kiln, "sin", wrong)
    assert run(sweep, monkeypatch, "--filter", "^(sin|cos)[(]", "--layouts", "transposed")
    assert [line[:14] for line in capsys.readouterr().out.splitlines() if "FAILED" in line] == ["FAILED: sin(a)"]
