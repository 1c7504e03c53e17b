"""Every op's values, dtypes, shapes and gradients. KILN_PARITY_CASES sets the number of cases for each."""

import inspect
from typing import Any

import kiln
import pytest
import torch

from . import image_cases, index_cases, layer_cases, shape_cases, vocabulary_cases  # noqa: F401  (they fill the table)
from .cases import TABLE
from .compare import assert_close, compare_cases, full_precision  # noqa: F401
from .draw import DTYPES, Draw, draws
from .references import method, reference
from .test_random import RANDOM_OPS

# Public functions and methods with no case, by the reason.
UNCOMPARED = {
    "onnxruntime is its reference": "export_onnx has_onnx",
    "its elements are not set": "empty empty_like Tensor.data_ptr",
    "the comparisons themselves run on it": """Tensor.backward Tensor.requires_grad_ Tensor.numpy
        manual_seed allow_tf32 set_allow_tf32 synchronize cuda_device_count""",
    "it has a test of its own in this folder": "promote_types grad compile vjp jvp jacobian batch_jacobian hessian",
    "it moves, shares or watches values, and computes none": """Tensor.cpu Tensor.cuda Tensor.register_hook
        from_dlpack from_numpy""",
    "it reads or sets a mode or the state of the process": """no_grad enable_grad is_grad_enabled autocast_dtype
        random_state set_random_state get_num_threads set_num_threads memory_stats reset_peak_memory set_memory_limit
        empty_cache cmake_prefix_path best_autocast_dtype""",
    "it is for the authors of ops": """autocast_down autocast_up all_ops load_library check_op check_function gradcheck
        gradgradcheck""",
    "it draws a plot": "to_svg save_svg",
    "it calls the function of its name, whose keyword differs in PyTorch": "Tensor.split",
    "it reads a file": "load_weights",
}


def ours(name: str) -> Any:
    return method(name.removeprefix("Tensor.")) if name.startswith("Tensor.") else getattr(kiln, name)


@pytest.mark.parametrize("name", TABLE)
def test_op(name: str, device: str) -> None:
    compare_cases(name, ours(name), reference(name), TABLE[name], device)


def test_every_public_function_has_a_case_or_a_reason() -> None:
    def public(owner: Any) -> set[str]:
        members = inspect.getmembers(owner, lambda x: callable(x) and not inspect.isclass(x))
        return {name for name, _ in members if not name.startswith("_")}

    methods = {name for name in public(kiln.Tensor) if getattr(kiln.Tensor, name) is not getattr(kiln, name, None)}
    found = public(kiln) | {f"Tensor.{name}" for name in methods}
    excused = {name for names in UNCOMPARED.values() for name in names.split()}
    assert found - TABLE.keys() - RANDOM_OPS - excused == set()
    assert excused - (found - TABLE.keys()) == set()


@pytest.mark.parametrize("name", [name for name in TABLE if not name.startswith("Tensor.")])
def test_the_cases_use_every_parameter(name: str) -> None:
    signature = inspect.signature(ours(name))
    unused = set(signature.parameters)
    for draw in draws(name, 100):
        call = TABLE[name](draw)
        unused -= signature.bind(*call.args, **call.kwargs).arguments.keys()
        if not unused:
            break
    assert unused == set()


def test_promote_types() -> None:
    for a in DTYPES:
        for b in DTYPES:
            expected = str(torch.promote_types(getattr(torch, a), getattr(torch, b)))
            assert kiln.promote_types(a, b).name == expected.removeprefix("torch."), (a, b)


def test_second_derivatives(device: str) -> None:
    """Of a gradient penalty."""
    d = Draw("second derivatives")
    inputs = [d.tensor(shape, grad=False) for shape in ([2, 3, 6, 6], [4, 3, 3, 3], [5, 16])]

    def penalty_gradients(lib: Any, F: Any, grad: Any, on: str) -> Any:
        x, filters, weight = (each.make(lib, on).requires_grad_() for each in inputs)
        hidden = F.max_pool2d(F.gelu(F.group_norm(F.conv2d(x, filters), 2)), 2).flatten(1)
        loss = F.cross_entropy(F.linear(F.layer_norm(hidden, [16]).tanh(), weight), lib.tensor([4, 0], device=on))
        return grad(grad(loss, x, create_graph=True)[0].norm(), [x, filters, weight])

    expected = penalty_gradients(torch, torch.nn.functional, torch.autograd.grad, "cpu")
    for a, b in zip(penalty_gradients(kiln, kiln, kiln.grad, device), expected, strict=True):
        assert_close(a, b, 1e-10)
