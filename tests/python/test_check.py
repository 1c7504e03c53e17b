"""gradcheck and check_op."""

import kiln
import numpy as np
import pytest
from kiln import nn


def leaf(device, dtype=np.float64):
    return kiln.tensor(np.array([[0.5, 1.5], [2.0, 3.0]], dtype)).to(device).requires_grad_()


def test_right_gradients_pass(device):
    def function(x, dim, absent):
        assert absent is None
        return kiln.softmax(x, dim), x * x

    for order, check in enumerate((kiln.gradcheck, kiln.gradgradcheck), 1):
        report = check(function, (leaf(device), 1, None))
        assert report, report
        assert (report.order, report.method, report.dtype, report.mismatches) == (order, "f64", kiln.float64, [])
    assert kiln.gradcheck(function, (leaf(device), 1, None)).checked_entries == 32


def test_a_wrong_gradient_is_located(device):
    report = kiln.gradcheck(lambda x: x * x.detach(), leaf(device))
    assert not report
    [mismatch] = report.mismatches
    assert (mismatch.fault, mismatch.diagnosis, mismatch.input) == ("wrong_gradient", "constant_factor", 0)
    assert (mismatch.factor, mismatch.numeric) == pytest.approx((0.5, 2 * mismatch.analytic))
    assert mismatch.input_index == mismatch.output_index
    assert mismatch.message.splitlines()[0] in str(report)
    assert kiln.gradcheck(lambda x: x * x.detach(), leaf(device), atol=10)


def test_a_kink_is_reported():
    [kink] = kiln.gradcheck(kiln.relu, kiln.tensor(np.array([1.0, 0.0]), requires_grad=True)).kinks
    assert (kink.input_index, kink.left, kink.right) == ((1,), pytest.approx(0), pytest.approx(1))


def test_a_modules_parameters_are_checked_and_left_as_found(device):
    class Leaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)
            self.register_buffer("calls", kiln.zeros(1))

        def forward(self, x):
            self.calls = self.calls + 1
            return self.layer(x) + self.layer.bias.detach()

    module = Leaky().to(device)
    report = kiln.gradcheck(module, leaf(device, np.float32))
    assert [mismatch.input_name for mismatch in report.mismatches] == ["layer.bias"]
    assert (report.method, module.calls.item()) == ("widened", 0)
    assert all(p.grad is None and p.dtype == kiln.float32 for p in module.parameters())


def test_a_function_may_refuse_float64():
    def narrow(x):
        if x.dtype == kiln.float64:
            raise kiln.Error("no float64 here")
        return x * x

    assert kiln.gradcheck(narrow, leaf("cpu", np.float32)).method == "low_precision"
    assert kiln.gradcheck(narrow, leaf("cpu", np.float32), reference=lambda x: x * x).method == "reference"


@pytest.mark.parametrize("error", [KeyError("mine"), kiln.Error("mine")])
def test_an_exception_is_passed_on(error):
    def failing(x):
        raise error

    with pytest.raises(type(error)) as caught:
        kiln.gradcheck(failing, leaf("cpu"))
    assert caught.value is error
    with pytest.raises(TypeError, match="must return tensors, not float"):
        kiln.gradcheck(lambda x: 1.0, leaf("cpu"))


def test_check_op_reports_what_it_checked(device):
    report = kiln.check_op("sqrt", device=device, dtypes=[kiln.float32], gradient_order=1)
    assert report, report
    assert (report.op, report.findings, report.second_gradient_entries) == ("sqrt", [], 0)
    assert {(kernel.device, *kernel.dtypes) for kernel in report.kernels} == {(kiln.device(device), kiln.float32)}
    with pytest.raises(kiln.Error, match='no op named "sqroot"'):
        kiln.check_op("sqroot")


def test_check_op_reports_a_fault():
    report = kiln.check_op("add", device="cpu", samples=[kiln.Sample(kiln.ones(2), kiln.ones(3))])
    assert not report
    assert report.has("faulty_record")
    assert report.findings[0].message.splitlines()[0] in str(report)


def test_check_function_takes_kilns_own(device):
    def scaled(x, scale, weight):
        return scale * x * weight * weight.detach()

    report = kiln.check_function(scaled, (leaf(device), 3, leaf(device)), reference=lambda x, s, w: s * x * w * w)
    assert [(finding.fault, finding.operand) for finding in report.findings] == [("wrong_gradient", "weight")], report
    report = kiln.check_function(nn.Linear(2, 3).to(device), leaf(device, np.float32))
    assert report and report.gradient_entries == (4 + 6 + 3) * 6, report
