"""Mistakes in real Triton kernels. They need a GPU, or else TRITON_INTERPRET=1."""

import os

import kiln
import pytest
import torch

pytest.importorskip("triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not IS_INTERPRETED and not (torch.cuda.is_available() and kiln.cuda_device_count() > 0):
    pytest.skip("needs a GPU", allow_module_level=True)

from .triton_kernels import scale_with  # noqa: E402

on_gpu_only = pytest.mark.skipif(IS_INTERPRETED, reason="needs a GPU")


def inputs(rows=4, dtype=torch.float32):
    torch.manual_seed(0)
    device = "cpu" if IS_INTERPRETED else "cuda"
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in ((rows, 64), (64,))]


def test_the_right_kernel_passes():
    report = kiln.check_function(scale_with(), inputs(), reference=torch.mul)
    assert report, report


@on_gpu_only
def test_its_atomics_are_called_rounding_noise():
    given = inputs(rows=2048)
    report = kiln.check_function(scale_with(), given, harder_samples=False)
    assert report, report
    assert "rounding noise" in report.notes[0] and "the gradient of weight" in report.notes[0]
    report = kiln.gradcheck(scale_with(), given)
    assert report and "rounding noise" in report.text, report


@pytest.mark.parametrize(
    ("mistake", "fault", "words"),
    [
        ("strides", "wrong_layout", "the upstream gradient expanded"),
        ("unmasked", "writes_outside", "past the end of output 0"),
        ("uncleared", "reads_uninitialized", "the gradient of weight is the empty_like at triton_kernels.py"),
        ("in place", "modified_input", "x changed"),
    ],
)
def test_a_mistake_is_caught(mistake, fault, words):
    report = kiln.check_function(scale_with(mistake), inputs(), reference=torch.mul)
    assert {finding.fault for finding in report.findings} == {fault}, report
    assert words in report.text, report


@on_gpu_only
@pytest.mark.skipif(not os.environ.get("KILN_LARGE_TESTS"), reason="needs KILN_LARGE_TESTS, and 20 GB")
@pytest.mark.parametrize("mistake", [None, "32 bits"])
def test_offsets_of_32_bits_are_caught_on_request(mistake):
    options = {"harder_samples": False, "huge_sample": True, "gradient_order": 0}
    report = kiln.check_function(scale_with(mistake), inputs(dtype=torch.bfloat16), **options)
    assert report.harder_samples == 1, report
    assert bool(report) == (mistake is None), report
    assert ("may have overflowed 32 bits" in report.text) == (mistake is not None), report
