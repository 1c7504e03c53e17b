"""Runs the Python blocks of each page of the manual, in order and in one namespace."""

import re
import shutil
from pathlib import Path

import pytest
from test_library import library

ROOT = Path(__file__).resolve().parents[2]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def pytorch_model_and_checkpoint():
    """What training.md's block takes for granted. The model is that of tests/compat/v1/training_run.h."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("safetensors.torch")
    shutil.copy(ROOT / "tests/compat/v1/checkpoint.safetensors", "run.safetensors")
    layers = {
        "first": torch.nn.Linear(4, 4, bias=False),
        "norm": torch.nn.BatchNorm1d(4),
        "second": torch.nn.Linear(4, 4),
        "head": torch.nn.Linear(4, 3),
    }
    return {"model": torch.nn.ModuleDict(layers), "safetensors": pytest.importorskip("safetensors")}


def folder_of_photos():
    """What data.md's block takes for granted."""
    images = pytest.importorskip("test_images")
    images.require_image_libraries()
    for name in ("cats", "dogs"):
        Path("photos", name).mkdir(parents=True)
        images.noise().save(f"photos/{name}/1.jpg")
    return {}


def onnx_and_its_runtime():
    if not pytest.importorskip("kiln").has_onnx():
        pytest.skip("kiln was built without ONNX")
    return {"onnxruntime": pytest.importorskip("onnxruntime")}


def pytorch_function():
    """What the three lines that check an extension take for granted."""
    torch = pytest.importorskip("torch")
    return {"softmax": lambda t: t.log_softmax(-1).exp(), "x": torch.randn(4, 8, requires_grad=True)}


CONTEXTS = {
    "training.md": pytorch_model_and_checkpoint,
    "data.md": folder_of_photos,
    "onnx.md": onnx_and_its_runtime,
    "checking.md": pytorch_function,
}
PAGES = sorted(filter(blocks_of, [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")]))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = CONTEXTS.get(page.name, dict)()
    for block in blocks_of(page):
        if "libcustom_ops.so" in block:
            Path("libcustom_ops.so").symlink_to(library("custom_ops"))
        exec(block, names)


def test_the_pages_are_found():
    assert {"python.md", "python-training.md", *CONTEXTS} <= {page.name for page in PAGES}
