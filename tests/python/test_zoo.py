"""The zoo's runner, on a tiny model, and that its own models can be made. No time is judged."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ZOO = Path(__file__).resolve().parents[2] / "bench/zoo"
MODELS = """
from library import Linear, mse_loss, nn

class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Linear(4, 2)

    def batch(self, rng):
        return rng.random((8, 4), "float32"), rng.random((8, 2), "float32")

    def forward(self, x, y):
        return mse_loss(self.layer(x), y)

MODELS = {"tiny": Tiny, "broken": None}
"""


def run(*arguments):
    command = [sys.executable, "-B", ZOO / "run.py", "--device", "cpu", "--threads", "1", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


def test_both_libraries_train_a_file_of_models_alike(models, tmp_path):
    pytest.importorskip("torch")
    done = run("tiny", "--models", models, "--json", tmp_path / "rows")
    assert done.returncode == 0, done.stderr
    assert "fixed: geometric mean" in done.stdout
    assert "default: geometric mean" in done.stdout
    ours, peer = map(json.loads, (tmp_path / "rows").read_text().splitlines())
    assert ours["later"] == pytest.approx(peer["later"], rel=1e-4)
    assert ours["later"] < ours["loss"]


def test_a_model_that_fails_fails_the_run(models):
    done = run("--models", models, "--no-peer")
    assert done.returncode == 1
    assert [line.split()[0] for line in done.stdout.splitlines() if "FAILED" in line] == ["broken"]


def test_the_zoo_needs_nothing_that_kiln_lacks():
    script = "import models; print(len([kind() for kind in models.MODELS.values()]))"
    paths = os.pathsep.join([str(ZOO), *sys.path])
    env = os.environ | {"ZOO_LIBRARY": "kiln", "PYTHONPATH": paths}
    assert subprocess.check_output([sys.executable, "-B", "-c", script], env=env, text=True) == "10\n"
