"""The checks find nothing in PyTorch's own ops. KILN_LONG_TESTS=1 runs every op in every dtype with ten seeds."""

import os

import kiln
import pytest
import torch

from .pytorch_ops import OPS, inputs_of

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")  # of a variance, at a size of 1

DTYPES = (torch.float64, torch.float32, torch.bfloat16)
if os.environ.get("KILN_LONG_TESTS"):
    GRADCHECKS = FUNCTION_CHECKS = [(name, dtype, range(10)) for name in OPS for dtype in DTYPES]
else:
    GRADCHECKS = [(name, DTYPES[i % 3], [i]) for i, name in enumerate(OPS)][::2]
    FUNCTION_CHECKS = GRADCHECKS[::5]


def test_there_are_a_hundred():
    assert len(OPS) >= 100


@pytest.mark.parametrize("seed", [0, 2, 7])
def test_a_bias_before_a_norm_whose_gradient_is_all_rounding(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.25))
    report = kiln.check_function(model, torch.randn(5, 3, requires_grad=True))
    assert report, report


def assert_no_alarm(check, name, dtype, seeds, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    reports = {}
    for seed in seeds:
        torch.manual_seed(seed)
        reports[seed] = check(OPS[name][0], inputs_of(name, dtype, device), seed=seed)
    failures = [f"seed {seed}: {report}" for seed, report in reports.items() if not report]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(("name", "dtype", "seeds"), GRADCHECKS, ids=str)
def test_gradcheck(name, dtype, seeds, device):
    assert_no_alarm(kiln.gradcheck, name, dtype, seeds, device)


# In these the rule's terms cancel, and leave only rounding.
CANCELLING = [("layer_norm", torch.float32, [6]), ("logcumsumexp", torch.bfloat16, [8])]


@pytest.mark.parametrize(("name", "dtype", "seeds"), FUNCTION_CHECKS + CANCELLING, ids=str)
def test_check_function(name, dtype, seeds, device):
    assert_no_alarm(kiln.check_function, name, dtype, seeds, device)
