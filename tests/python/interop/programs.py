"""Runs the C++ programs of the build that holds the package, or those in the folder KILN_PROGRAMS."""

import json
import os
import subprocess
from pathlib import Path

import kiln
import pytest


def path_of(name):
    program = Path(os.environ.get("KILN_PROGRAMS", Path(kiln.__file__).parents[2] / "bin")) / name
    if not program.exists():
        pytest.skip(f"{program} is not built")
    return program


def run(name, *arguments, status=0):
    """Gives all that the program printed."""
    result = subprocess.run([path_of(name), *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_model(case, device, weights, folder):
    """See run_model.cpp."""
    run("run_model", json.dumps(case), device, weights, folder)
