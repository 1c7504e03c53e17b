"""Each mistake is caught, with words that point at its cause. KILN_LONG_TESTS=1 tries each in every dtype."""

import os

import kiln
import pytest
import torch

from .mistakes import MISTAKES

NAMES = ("x", "weight", "bias")
IS_LONG = "KILN_LONG_TESTS" in os.environ
CASES = [
    pytest.param(mistake, dtype, id=f"{mistake.name}-{dtype}")
    for i, mistake in enumerate(MISTAKES)
    for dtype in (mistake.dtypes if IS_LONG else [mistake.dtypes[i % len(mistake.dtypes)]])
]


def check(mistake, dtype, **options):
    torch.manual_seed(0)
    options = {"input_names": NAMES, **options, **mistake.options}
    return kiln.check_function(mistake.function(), mistake.inputs(dtype), **options)


def assert_caught(report, mistake):
    assert not report
    assert any(found.fault == mistake.fault and mistake.words in found.message for found in report.findings), report


@pytest.mark.parametrize(("mistake", "dtype"), CASES)
def test_check_function_catches(mistake, dtype):
    assert_caught(check(mistake, dtype, reference=mistake.right if mistake.needs_reference else None), mistake)


@pytest.mark.parametrize("mistake", MISTAKES[:: 1 if IS_LONG else 5], ids=lambda mistake: mistake.name)
def test_with_a_reference_it_is_the_first_finding(mistake):
    dtype = torch.float32 if torch.float32 in mistake.dtypes else mistake.dtypes[0]
    report = check(mistake, dtype, reference=mistake.right)
    assert_caught(report, mistake)
    assert report.findings[0].fault == mistake.fault, report


@pytest.mark.parametrize(("mistake", "dtype"), [case for case in CASES if case.values[0].gradcheck_words])
def test_gradcheck_catches(mistake, dtype):
    torch.manual_seed(0)
    report = kiln.gradcheck(mistake.function(), mistake.inputs(dtype), input_names=NAMES)
    assert not report
    assert mistake.gradcheck_words in report.text, report
