"""Runs one call in both libraries, and compares results, gradients and what became of the arguments."""

import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import kiln
import numpy as np
import pytest
import torch

from .draw import DEVICE, FLOATS, Call, Draw, DType, Input, draws

Function = Callable[..., Any]
Case = Callable[[Draw], Call]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 2e-2, "bfloat16": 6e-2}


@pytest.fixture(autouse=True)
def full_precision() -> Iterator[None]:
    was_allowed = kiln.allow_tf32()
    kiln.set_allow_tf32(False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PyTorch's, about the corner cases that are wanted here
        yield
    kiln.set_allow_tf32(was_allowed)


def dtype_name(x: Any) -> str:
    return str(x.dtype).partition(".")[2]


def values(x: Any) -> Any:
    """A copy of a tensor of either library, as an f64 array."""
    return np.array(x.detach().double().numpy())


def assert_close(got: Any, expected: Any, tolerance: float, what: str = "") -> None:
    """Non-finite values must match. The tolerance is relative to the largest of the others, or to 1."""
    got, expected = values(got), values(expected)
    assert got.shape == expected.shape, f"{what}: shape {got.shape}, PyTorch's {expected.shape}"
    if (got == expected).all():
        return
    finite = np.isfinite(expected)
    with np.errstate(invalid="ignore"):
        near = np.abs(got - expected) <= tolerance * np.abs(expected[finite]).max(initial=1)
    wrong = ~(near | (got == expected) | (np.isnan(got) & np.isnan(expected)))
    assert not wrong.any(), (
        f"{what}: {wrong.sum()} of {wrong.size} differ, from {np.argwhere(wrong)[0]}: "
        f"{got[wrong][:4]}, PyTorch's {expected[wrong][:4]}"
    )


class Run:
    """A call in one library. With `widen`, floating tensors are made in f64."""

    def __init__(self, lib: Any, function: Function, call: Call, device: str = "cpu", widen: bool = False) -> None:
        self.lib, self.device, self.widen = lib, device, widen
        self.inputs: list[Any] = []
        result = function(*self.make(call.args), **{name: self.make(arg) for name, arg in call.kwargs.items()})
        results = result if isinstance(result, tuple | list) else [result]
        self.outputs = [x for x in results if isinstance(x, lib.Tensor)]
        self.plain_outputs = [x for x in results if not isinstance(x, lib.Tensor)]

    def make(self, argument: Any) -> Any:
        if isinstance(argument, Input):
            self.inputs.append(argument.make(self.lib, self.device, self.widen))
            return self.inputs[-1]
        if argument is DEVICE:
            return self.device
        if isinstance(argument, DType):
            return getattr(self.lib, argument.name)
        return type(argument)(map(self.make, argument)) if isinstance(argument, list | tuple) else argument

    def backward(self, upstream: list[Input]) -> None:
        for output, gradient in zip(self.outputs, upstream, strict=True):
            if output.requires_grad:
                output.backward(gradient.make(self.lib, self.device).to(output.dtype), retain_graph=True)

    def tensors(self) -> dict[str, Any]:
        found = {f"output {i}": x for i, x in enumerate(self.outputs)}
        found |= {f"input {i}, afterwards": x for i, x in enumerate(self.inputs)}
        return found | {f"gradient {i}": x.grad for i, x in enumerate(self.inputs) if x.grad is not None}


def assert_like(got: Any, expected: Any, tolerance: float, what: str) -> None:
    expected = expected.to(getattr(torch, dtype_name(got)))
    if what.startswith("gradient"):  # whether an overflow ends as NaN or infinity depends on the order of the terms
        got, expected = got + 0 * got, expected + 0 * expected
    assert_close(got, expected, tolerance if dtype_name(got) in FLOATS else 0, what)


def only_pytorch_refuses(error: Exception) -> bool:
    """Whether it merely lacks the op for a dtype, mostly bool."""
    return re.search("not implemented for|Boolean inputs not|support bool|a bool tensor is not", str(error)) is not None


def compare(ours: Function, theirs: Function, call: Call, draw: Draw, device: str) -> bool:
    """PyTorch gives the dtypes, and in f64 the values. Returns False where both libraries refuse the call."""
    try:
        native = Run(torch, theirs, call)
    except (RuntimeError, IndexError, ValueError) as error:
        try:
            Run(kiln, ours, call, device)
            kiln.synchronize()
        except (kiln.Error, TypeError):
            return False
        if only_pytorch_refuses(error):
            return False
        raise AssertionError(f"only PyTorch refuses this: {error}") from None
    is_wide = all(dtype_name(x) not in FLOATS[1:] for x in native.inputs)
    wide, run = native if is_wide else Run(torch, theirs, call, widen=True), Run(kiln, ours, call, device)
    described = [[(list(x.shape), dtype_name(x), x.requires_grad) for x in r.outputs] for r in (run, native)]
    assert described[0] == described[1], f"gives {described[0]}, PyTorch {described[1]}"
    assert run.plain_outputs == native.plain_outputs, f"gives {run.plain_outputs}, PyTorch {native.plain_outputs}"
    assert all(x.device.type == device for x in run.outputs), "a result is on another device"
    upstream = [draw.tensor(shape, dtype, grad=False) for shape, dtype, _ in described[1]]
    try:
        wide.backward(upstream)
    except RuntimeError as error:
        if only_pytorch_refuses(error):
            return False
        raise
    run.backward(upstream)
    assert all(x.grad is None or x.grad.dtype == x.dtype for x in run.inputs), "a gradient has another dtype"
    tolerance = max((TOLERANCES.get(dtype_name(x), 0) for x in native.inputs + native.outputs), default=0)
    got, expected = run.tensors(), wide.tensors()
    assert got.keys() == expected.keys(), f"gives {list(got)}, PyTorch {list(expected)}"
    for what, x in got.items():
        try:
            assert_like(x, expected[what], tolerance, what)
        except AssertionError:
            if is_wide:
                raise
            if native.tensors().keys() != expected.keys():
                native.backward(upstream)
            assert_like(x, native.tensors()[what], tolerance, what)  # narrow dtypes may overflow or cancel in both
    return True


def compare_cases(name: str, ours: Function, theirs: Function, case: Case, device: str) -> None:
    failures, accepted = [], []
    for i, draw in enumerate(draws(name)):
        call = case(draw)
        try:
            accepted.append(compare(ours, theirs, call, draw, device))
        except Exception as error:  # every failure is wanted, with its arguments
            failures.append(f"case {i}, {name}{call}\n    {type(error).__name__}: {str(error).splitlines()[0]}")
    if failures:
        pytest.fail(f"{len(failures)} cases differ\n" + "\n".join(failures[:5]), pytrace=False)
    assert sum(accepted) >= len(accepted) / 2, "most of the cases are invalid, and compare nothing"


def assert_same_distribution(got: Any, expected: Any, what: str) -> None:
    """Kolmogorov and Smirnov's test, which samples of one distribution fail less than once in a million times."""
    a, b = np.sort(got, axis=None), np.sort(expected, axis=None)
    points = np.concatenate([a, b])
    gap = np.abs(a.searchsorted(points, "right") / a.size - b.searchsorted(points, "right") / b.size).max()
    assert gap < 2.7 * np.sqrt(1 / a.size + 1 / b.size), f"{what}: the distribution functions are {gap} apart"
