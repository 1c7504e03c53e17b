"""What the checks take from PyTorch, and what they leave as they found it."""

import subprocess
import sys

import kiln
import pytest
import torch
import torch.nn.functional as F

from .mistakes import pointer, square

CHECKS = (kiln.gradcheck, kiln.gradgradcheck, kiln.check_function)


@pytest.fixture
def on(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    torch.manual_seed(0)
    return device


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def with_rule(forward, rule):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return forward(x, weight)

        @staticmethod
        def backward(ctx, grad):
            return rule(grad, *ctx.saved_tensors)

    return Function.apply


def faults(report):
    return {(finding.fault, finding.operand) for finding in report.findings}


def test_pytorch_is_not_imported_for_kilns_own_tensors():
    program = """
import sys, kiln
x = kiln.randn(3).requires_grad_()
assert kiln.gradcheck(kiln.tanh, x) and kiln.check_function(kiln.tanh, x) and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_defaults_pass_a_right_function_of_a_real_size(on, dtype):
    inputs = (leaf(2, 16, 64, device=on, dtype=dtype), leaf(64, device=on, dtype=dtype))
    function = with_rule(torch.mul, lambda grad, x, weight: (grad * weight, (grad * x).flatten(0, -2).sum(0)))
    for check in (kiln.gradcheck, kiln.check_function):
        report = check(function, inputs)
        assert report, report


@pytest.mark.parametrize("check", CHECKS)
def test_inputs_a_module_and_the_random_sequence_are_left_as_found(on, check):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.25)).to(on)
    x = leaf(5, 3, device=on)
    before = [tensor.detach().clone() for tensor in (x, *model.state_dict().values())]
    state = torch.get_rng_state()
    with torch.no_grad():
        report = check(model, x)
    assert report, report
    assert all(map(torch.equal, before, (x, *model.state_dict().values())))
    assert torch.equal(torch.get_rng_state(), state) and torch.backends.cudnn.allow_tf32
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


def test_a_parameter_is_named():
    layer = torch.nn.Linear(3, 2)
    report = kiln.gradcheck(lambda x: layer(x) + layer.bias.detach(), leaf(4, 3), module=layer)
    assert [(found.input_name, found.diagnosis) for found in report.mismatches] == [("bias", "constant_factor")]


def test_every_wrong_input_is_listed_by_the_name_in_forward():
    function = with_rule(torch.mul, lambda grad, x, weight: (grad * torch.nan, -grad * x))
    inputs = (leaf(3), leaf(3))
    found = [(mismatch.input_name, mismatch.fault) for mismatch in kiln.gradcheck(function, inputs).mismatches]
    assert found == [("x", "not_finite"), ("weight", "wrong_gradient")]
    assert faults(kiln.check_function(function, inputs)) == {("wrong_gradient", "x"), ("wrong_gradient", "weight")}


def test_no_finding_hides_the_others():
    def forward(x, weight):
        y = x * weight
        pointer(x, min(x.numel(), 1)).zero_()
        return y

    def rule(grad, x, weight):
        return torch.empty(x.shape, dtype=x.dtype).add_(grad * weight), 3 * pointer(grad).view(x.shape) * x

    report = kiln.check_function(with_rule(forward, rule), (leaf(6), leaf(6)))
    wanted = {("modified_input", "x"), ("reads_uninitialized", "x"), ("wrong_gradient", "weight")}
    assert faults(report) == wanted | {("wrong_layout", "weight")}, report


def test_gradcheck_tells_an_uncleared_buffer_from_a_wrong_rule():
    def rule(grad, x, weight):
        buffer = torch.empty_like(x)
        if not kiln._kiln.is_memory_guarded():
            buffer.fill_(7)  # what the allocator might have left there
        return buffer.add_(grad * weight), 2 * grad * x

    report = kiln.gradcheck(with_rule(torch.mul, rule), (leaf(6), leaf(6)))
    found = [(mismatch.input_name, mismatch.fault) for mismatch in report.mismatches]
    assert found == [("x", "reads_uninitialized"), ("weight", "wrong_gradient")], report


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_sum_in_another_order_is_noise_and_hides_no_wrong_rule(dtype, factor):
    torch.manual_seed(0)
    order = torch.Generator()

    def rule(grad, x, weight):
        terms = (grad * x)[torch.randperm(len(x), generator=order)]
        return grad * weight, factor * terms.sum(0)

    function, inputs = with_rule(torch.mul, rule), (leaf(48, 3, dtype=dtype), leaf(3, dtype=dtype))
    for report in (kiln.gradcheck(function, inputs), kiln.check_function(function, inputs, harder_samples=False)):
        assert bool(report) == (factor == 1), report
        assert "rounding noise" in report.text and ("constant factor" in report.text) == (factor == 2), report
    assert kiln.gradcheck(function, inputs, nondet_tol=0).mismatches[0].fault == "not_repeatable"
    assert kiln.check_function(function, inputs, deterministic=True, harder_samples=False).has("not_repeatable")


def test_second_derivatives(on):
    inputs = (leaf(4, device=on), leaf(4, device=on))
    function = with_rule(torch.mul, lambda grad, x, weight: (grad * weight, grad * x.detach()))
    assert kiln.gradgradcheck(torch.atan2, inputs) and kiln.check_function(function, inputs)
    [mismatch] = kiln.gradgradcheck(function, inputs).mismatches
    assert (mismatch.output_name, mismatch.input_name, mismatch.diagnosis) == ("grad of weight", "x", "zero")
    assert faults(kiln.check_function(function, inputs, gradient_order=2)) == {("wrong_second_gradient", "x")}


def test_a_saved_state_needs_no_gradient():
    def function(x):
        return {"y": x.softmax(-1), "state": x.detach().logsumexp(-1)}

    report = kiln.gradcheck(function, leaf(2, 3), output_names=("y", "state"))
    assert report and report.notes == ["state requires no gradient, so it is not checked"]
    assert kiln.check_function(function, leaf(2, 3), reference=lambda x: x.softmax(-1))


def test_a_kernel_for_one_dtype_and_contiguous_inputs(on):
    def kernel(x):
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and x.shape[-1] % 8 == 0, "unsupported"
        return F.silu(x)

    x = leaf(3, 8, device=on, dtype=torch.bfloat16)
    assert kiln.gradcheck(kernel, x).method == "low_precision"
    for reference in (None, F.silu):
        report = kiln.check_function(kernel, x, reference=reference)
        assert report, report
        assert {"layout", "sample"} <= {skipped.what for skipped in report.skipped if "unsupported" in skipped.reason}


def test_the_buffers_inside_a_custom_op_are_guarded():
    @torch.library.custom_op("kiln_tests::accumulate", mutates_args=())
    def accumulate(values: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(values).add_(values)

    report = kiln.check_function(accumulate, torch.randn(5))
    assert faults(report) == {("reads_uninitialized", "output 0")}, report
    assert "the empty_like at test_pytorch_functions.py" in report.text


def test_arguments_of_other_kinds():
    def function(parts, count, weight, running):
        running += 1
        return square(torch.cat(parts))[:count] * weight

    inputs = ([leaf(2), leaf(3)], 3, torch.tensor([1, 2, 3], dtype=torch.int8), torch.zeros(1))
    assert faults(kiln.check_function(function, inputs)) == {("modified_input", "running")}
    assert kiln.check_function(function, inputs, mutates_args=["running"])
    assert kiln.gradcheck(function, inputs, precision=torch.float32).checked_entries == 5 * 3
    with pytest.raises(ValueError, match="'runing', but the inputs are parts, count, weight, running"):
        kiln.check_function(function, inputs, mutates_args=["runing"])
    with pytest.raises(TypeError, match="must all be kiln's, or all PyTorch's"):
        kiln.gradcheck(torch.mul, (leaf(2), kiln.ones(2)))
    with pytest.raises(TypeError, match=r"x is torch\.complex64"):
        kiln.gradcheck(square, leaf(2, dtype=torch.complex64))


@pytest.mark.parametrize("check", CHECKS)
def test_the_functions_own_error_and_an_interrupt_are_passed_on(check):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        check(torch.mm, (leaf(2, 3), leaf(2, 3)))

    def interrupted(grad, x, weight):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(with_rule(torch.mul, interrupted), (leaf(2), leaf(2)))
