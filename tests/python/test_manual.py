"""Runs the Python blocks of each page of the manual, in order and in one namespace, and tests the check of links."""

import inspect
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import kiln
import pytest
from test_library import library

ROOT = Path(__file__).resolve().parents[2]
pages = runpy.run_path(str(ROOT / "tests/docs/pages.py"))


def blocks_of(page):
    return [block for block in pages["blocks_of"](page) if block.language == "python"]


def functions_in(code):
    """Those that a `def` makes, at any depth."""
    for inner in filter(inspect.iscode, code.co_consts):
        if inner.co_flags & inspect.CO_NEWLOCALS and not inner.co_name.startswith("<"):
            yield inner
        yield from functions_in(inner)


def run_blocks(page, names):
    """Returns the names of the page's functions that were never called."""
    defined, called = [], set()
    sys.setprofile(lambda frame, event, argument: called.add(id(frame.f_code)))
    try:
        for block in blocks_of(page):
            code = compile("\n" * (block.lines.start - 1) + textwrap.dedent(block.code), page, "exec")
            if "CudaKernel" not in block.code or kiln.cuda_device_count() > 0:
                defined += functions_in(code)
            if "libcustom_ops.so" in block.code:
                Path("libcustom_ops.so").symlink_to(library("custom_ops"))
            exec(code, names)
    finally:
        sys.setprofile(None)
    return [function.co_name for function in defined if id(function) not in called]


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
    if not kiln.has_onnx():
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
    "README.md": pytorch_function,
}
PAGES = list(filter(blocks_of, pages["tested_pages"]()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_blocks(page, CONTEXTS.get(page.name, dict)()) == []


def test_the_pages_are_found():
    assert {"python.md", "python-training.md", *CONTEXTS} <= {page.name for page in PAGES}


def test_a_function_that_no_block_calls_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nclass A:\n    def used(self): ...\n    def idle(self): ...\n\nA().used()\n```\n")
    assert run_blocks(page, {}) == ["idle"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("[a](other.md#the-ops-kernels-1) [b](#top) [c](https://example.org/x) `[d](gone.md)`", None),
        ("```cpp\n[&](int x) {};\n```", None),
        ("[a](gone.md)", "broken link gone.md"),
        ("[`a`](other.md#gone)", "broken link other.md#gone"),
        ("[a](other.md#a-comment)", "broken link other.md#a-comment"),
        ("[a](#the-ops-kernels)", "broken link #the-ops-kernels"),
        ('<img src="gone.svg">', "broken link gone.svg"),
        ("```py\nx = 1\n```", "no test runs this block"),
        ("```\nint x;\n```", "no test runs this block"),
    ],
)
def test_the_check_of_pages(text, fault, tmp_path):
    (tmp_path / "other.md").write_text("# The op's `kernels`\n\n```sh\n# a comment\n```\n\n## The op's kernels\n")
    (tmp_path / "README.md").write_text(f"# Top\n\n{text}\n")
    found = list(pages["faults_of"](tmp_path, "README.md"))
    assert [fault in line for line in found] == [True] if fault else found == []
