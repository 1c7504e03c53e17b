"""Seeded programs of views and writes in place, beside PyTorch, and compiled beside eager."""

from typing import Any

import kiln
import numpy as np
import pytest
import torch

from .compare import assert_close
from .draw import CASES, Draw

FIRST_LINES = ["v0 = a * 1", "v1 = lib.zeros_like(a)", "v2 = (b * 2).t()", "v3 = lib.ones_like(b)[:, 1:].detach()"]
VIEWS = ["[1:]", "[::2]", "[-1]", "[..., 0]", "[..., 1:3]", ".t()", "[None]", ".diagonal()", ".unbind(-1)[0]"]
VIEWS += ["[None].expand(2, *{x}.shape)", ".chunk(2)[0]", "[:0]", "[...]"]
RESULTS = ["{x} + {y}", "{x} * {y}", "{x}.tanh()", "{x}.clone()", "{x}[index]", "{x} + {y}"]
WRITES = ["{x} += {y}", "{x} -= {y}", "{x} *= {y}", "{x} /= {y} * {y} + 1", "{x} *= 0.5", "{x}.copy_({y})"]
WRITES += ["{x}.fill_(2)", "{x}[0] = {y}.sum()", "{x}[-1] += {y}.sum()", "{x}[index] = ({x} * 0 + {y})[index]"]
WRITES += ["{x}[..., index] = 3", "{x}[{x} > 0.25] = -1", "{x}[index] += {y}.sum()", "{x}[{x} < 0.1] *= 2"]


def draw_program(d: Draw, with_masks: bool = True) -> list[str]:
    """Lines over the leaves a and b. Each is tried on untracked tensors, and dropped if it does not fit them."""
    names = {"lib": torch, "a": torch.ones(3, 4), "b": torch.ones(3, 4), "index": torch.tensor([-1, 0])}
    lines = list(FIRST_LINES)
    exec("\n".join(lines), names)
    for number in range(len(lines), len(lines) + d.randint(4, 16)):
        variables = [name for name in names if name[0] == "v"]
        x = d.choice(variables[-3:] if d.chance() else variables)
        y = d.choice([*variables, "a", "b"])
        if names[y].shape != names[x].shape:
            y += ".sum()"
        form = d.one(f"v{number} = {{x}}" + d.choice(VIEWS), d.choice(WRITES))
        form = d.choices([form, f"v{number} = " + d.choice(RESULTS), "del {x}"], [12, 3, len(variables) > 2])[0]
        line = form.format(x=x, y=f"({y} * 0.5)")  # PyTorch's result is undefined where a source overlaps its target
        is_write = form in WRITES
        repeats = 0 in names[x].stride() or ("index" in form and 1 in names[x].shape)
        if (is_write and repeats) or ("0.1]" in line and not with_masks):
            continue
        try:
            exec(line, names)
        except (RuntimeError, IndexError):
            continue
        lines.append(line)
    return lines


def loss_of(lib: Any, lines: list[str], a: Any, b: Any, index: Any) -> Any:
    names = {"lib": lib, "a": a, "b": b, "index": index}
    exec("\n".join(lines), names)
    variables = [x for name, x in names.items() if name[0] == "v"]
    terms = [
        (x.sin() * (lib.ones_like(x).flatten().cumsum(0).reshape(x.shape) + i)).sum() for i, x in enumerate(variables)
    ]
    return sum(terms) + (a * b).sum()


def derivatives(lib: Any, lines: list[str], a: Any, b: Any, index: Any) -> list[Any]:
    """The loss, its gradients by a plain pass and by a recorded one, and the gradients of those."""
    grad = kiln.grad if lib is kiln else torch.autograd.grad
    loss = loss_of(lib, lines, a, b, index)
    plain, recorded = grad(loss, [a, b], retain_graph=True), grad(loss, [a, b], create_graph=True)
    second = grad(sum((each * each).sum() for each in recorded), [a, b])
    return [each.detach() for each in (loss, *plain, *recorded, *second)]


def arguments(lib: Any, values: Any, device: str = "cpu") -> list[Any]:
    leaves = [lib.tensor(each, device=device, requires_grad=True) for each in values]
    return [*leaves, lib.tensor([-1, 0], device=device)]


def check_by_differences(lines: list[str], values: Any, gradients: list[Any]) -> None:
    direction = np.random.default_rng(0).normal(size=values.shape)
    with kiln.no_grad():
        low, high = (loss_of(kiln, lines, *arguments(kiln, values + h * direction)).item() for h in (-1e-7, 1e-7))
    slope = sum((each.numpy() * along).sum() for each, along in zip(gradients, direction, strict=True))
    assert slope == pytest.approx((high - low) / 2e-7, rel=1e-4, abs=1e-4), "\n".join(lines)


def test_gradients_are_pytorchs_or_else_right_or_refused(device: str) -> None:
    compared = 0
    for seed in range(3 * CASES):
        d = Draw(f"writes {seed}")
        lines, values = draw_program(d), d.numpy.normal(0, 0.5, (2, 3, 4))
        try:
            expected = derivatives(torch, lines, *arguments(torch, values))
        except RuntimeError:
            expected = []
        try:
            got = derivatives(kiln, lines, *arguments(kiln, values, device))
        except kiln.Error as error:
            assert not expected and "written in place" in str(error), "\n".join([str(error), *lines])
            continue
        compared += bool(expected)
        for ours, theirs in zip(got, expected, strict=bool(expected)):
            assert_close(ours, theirs, 1e-9, "\n".join(lines))
        if not expected:
            check_by_differences(lines, values, got[1:3])
    assert compared > CASES


def compare_compiled(lines: list[str], d: Draw, mode: str, device: str) -> None:
    def forward(*given: Any) -> Any:
        return loss_of(kiln, lines, *given)

    def whole(*given: Any) -> Any:
        return derivatives(kiln, lines, *given)

    step = kiln.compile(forward if mode == "forward" else whole, fixed=mode == "fixed")
    for _ in range(2):
        given = arguments(kiln, d.numpy.normal(0, 0.5, (2, 3, 4)), device)
        try:
            expected = whole(*given)
        except kiln.Error:
            return
        got = step(*given)
        if mode == "forward":
            got, expected = [got, *kiln.grad(got, given[:2])], expected[:3]
        for ours, theirs in zip(got, expected, strict=True):
            assert_close(ours, theirs, 1e-9, "\n".join(lines))


@pytest.mark.parametrize("mode", ["default", "fixed", "forward"])
def test_a_compiled_program_gives_what_the_eager_one_does(mode: str, device: str) -> None:
    for seed in range(CASES // 3 if device == "cpu" else CASES // 12):  # a GPU's plan compiles kernels
        d = Draw(f"compiled writes {mode} {seed}")
        compare_compiled(draw_program(d, with_masks=False), d, mode, device)
