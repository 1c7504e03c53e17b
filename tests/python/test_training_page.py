"""Runs the Python blocks of docs/python-training.md."""

import re
from pathlib import Path

from test_library import library


def test_the_page_runs(tmp_path, monkeypatch):
    page = Path(__file__).parents[2] / "docs" / "python-training.md"
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks:
        if "libcustom_ops.so" in block:
            Path("libcustom_ops.so").symlink_to(library("custom_ops"))
        exec(block, names)
    assert names["y"].shape == (4, 8)
