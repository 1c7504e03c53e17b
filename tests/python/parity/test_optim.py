"""Optimizers, schedules, clipping and loss scaling."""

import math
from collections.abc import Callable
from typing import Any

import kiln
import pytest
import torch
from torch.optim import lr_scheduler

from .compare import TOLERANCES, assert_close, full_precision  # noqa: F401
from .draw import CASES, Draw, draws


def sgd_options(d: Draw) -> dict[str, Any]:
    options = d.some(lr=d.random() / 10, momentum=d.one(0, 0.5, 0.9), weight_decay=d.random())
    return options | d.one(
        {"nesterov": True, "momentum": 0.8, "dampening": 0}, {"nesterov": False, "dampening": 0.3}, {}
    )


def adam_options(d: Draw) -> dict[str, Any]:
    return d.some(lr=d.random() / 10, betas=(d.random(), d.one(0.5, 0.9, 0.99)), eps=1e-3, weight_decay=d.random())


def rmsprop_options(d: Draw) -> dict[str, Any]:
    options = d.some(lr=d.random() / 10, alpha=d.one(0.5, 0.9), eps=1e-3, weight_decay=d.random())
    return options | d.some(momentum=d.one(0, 0.5), centered=d.chance(0.5))


OPTIMIZERS = {"SGD": sgd_options, "Adam": adam_options, "AdamW": adam_options, "RMSprop": rmsprop_options}


class Parameters:
    """The same ones in both libraries."""

    def __init__(self, d: Draw, device: str) -> None:
        d.dtype = d.dtype if d.dtype == "float64" else "float32"
        self.d, self.device, self.tolerance = d, device, TOLERANCES[d.dtype]
        inputs = [d.tensor(d.shape(least=1, most=500), writable=True) for _ in range(4)]
        self.ours = [x.make(kiln, device).requires_grad_() for x in inputs]
        self.theirs = [x.make(torch).clone().requires_grad_() for x in inputs]

    def draw_gradients(self, factor: float = 1) -> None:
        for i, (a, b) in enumerate(zip(self.ours, self.theirs, strict=True)):
            gradient = self.d.tensor(b.shape, writable=True)
            a.grad = b.grad = None
            if i == 0 or self.d.chance(0.8):
                a.grad, b.grad = gradient.make(kiln, self.device) * factor, gradient.make(torch) * factor

    def assert_alike(self, what: str) -> None:
        for a, b in zip(self.ours, self.theirs, strict=True):
            assert_close(a, b, self.tolerance, what)
            if b.grad is not None:
                assert_close(a.grad, b.grad, self.tolerance, f"{what}: a gradient")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name: str, device: str) -> None:
    for d in draws(name, CASES // 2):
        both, options, group = Parameters(d, device), OPTIMIZERS[name](d), OPTIMIZERS[name](d)
        if options.get("nesterov"):
            group.pop("momentum", None)
        ours, theirs = (
            getattr(lib.optim, name)([{"params": parameters[:2]}, {"params": parameters[2:], **group}], **options)
            for lib, parameters in ((kiln, both.ours), (torch, both.theirs))
        )
        what = f"{name}({options}) with a group of {group}"
        for _ in range(8):
            both.draw_gradients()
            ours.step()
            theirs.step()
        both.assert_alike(what)
        state = ours.state_dict()
        for i, entries in theirs.state_dict()["state"].items():
            for key, expected in entries.items():
                assert_close(state[f"state.{i}.{key}"], expected, both.tolerance, f"{what}: {key}")


def one_cycle(optimizer: Any, **options: Any) -> Any:
    rates = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, rates, 31, cycle_momentum=False, **options)


def warm_then_cosine(optimizer: Any) -> Any:
    parts = [lr_scheduler.LinearLR(optimizer, 0.2, total_iters=10), lr_scheduler.CosineAnnealingLR(optimizer, 20)]
    return lr_scheduler.SequentialLR(optimizer, parts, [10])


CYCLE: dict[str, Any] = {"pct_start": 0.45, "div_factor": 10, "final_div_factor": 50}
SCHEDULES: dict[str, tuple[Any, Callable[[Any], Any]]] = {
    "warmup": (kiln.optim.warmup(9), lambda o: lr_scheduler.LinearLR(o, 0.1, total_iters=9)),
    "warmup from a half": (kiln.optim.warmup(5, 0.5), lambda o: lr_scheduler.LinearLR(o, 0.5, total_iters=5)),
    "cosine": (kiln.optim.cosine(30), lambda o: lr_scheduler.CosineAnnealingLR(o, 30)),
    "cosine to a tenth": (kiln.optim.cosine(30, 0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 30, 0.05)),
    "step_decay": (kiln.optim.step_decay(7), lambda o: lr_scheduler.StepLR(o, 7)),
    "step_decay by halves": (kiln.optim.step_decay(1, 0.5), lambda o: lr_scheduler.StepLR(o, 1, 0.5)),
    "one_cycle": (kiln.optim.one_cycle(31), one_cycle),
    "one_cycle in lines": (
        kiln.optim.one_cycle(31, linear=True, **CYCLE),
        lambda o: one_cycle(o, anneal_strategy="linear", **CYCLE),
    ),
    "Schedule": (kiln.optim.Schedule(math.log1p), lambda o: lr_scheduler.LambdaLR(o, math.log1p)),
    "Scheduler of two in turn": (kiln.optim.warmup(10, 0.2).then(kiln.optim.cosine(20)), warm_then_cosine),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name: str, device: str) -> None:
    both = Parameters(Draw(name), device)
    ours, theirs = kiln.optim.SGD(both.ours, lr=0.5), torch.optim.SGD(both.theirs, lr=0.5)
    schedulers = kiln.optim.Scheduler(ours, SCHEDULES[name][0]), SCHEDULES[name][1](theirs)
    for step in range(30):
        both.draw_gradients()
        for each in (ours, theirs, *schedulers):
            each.step()
        assert schedulers[0].get_last_lr() == pytest.approx(schedulers[1].get_last_lr(), abs=1e-13), step
    both.assert_alike(name)


def test_clipping(device: str) -> None:
    for d in draws("clipping"):
        both = Parameters(d, device)
        both.draw_gradients()
        limit, options = d.one(0.5, 1e4), d.some(norm_type=d.one(1, 2, 3.5, math.inf))
        norm = kiln.nn.utils.clip_grad_norm_(both.ours, limit, **options)
        assert_close(norm, torch.nn.utils.clip_grad_norm_(both.theirs, limit, **options), both.tolerance, "the norm")
        both.assert_alike(f"clip_grad_norm_({limit}, {options})")
        kiln.nn.utils.clip_grad_value_(both.ours, 0.01)
        torch.nn.utils.clip_grad_value_(both.theirs, 0.01)
        both.assert_alike("clip_grad_value_")


def test_loss_scaling(device: str) -> None:
    for d in draws("GradScaler", CASES // 5):
        both = Parameters(d, device)
        options = d.some(init_scale=64.0, growth_factor=4.0, backoff_factor=0.25, growth_interval=2)
        ours = kiln.optim.GradScaler(device, **options), kiln.optim.Adam(both.ours), kiln.ones(1, device=device)
        theirs = torch.GradScaler("cpu", **options), torch.optim.Adam(both.theirs), torch.ones(1)
        for _ in range(12):
            both.draw_gradients(d.one(1, 1, 1, math.inf, math.nan) * ours[0].get_scale())
            side: Any
            for side in (ours, theirs):
                scaler, optimizer, loss = side
                assert scaler.scale(loss).item() == scaler.get_scale()
                scaler.step(optimizer)
                scaler.update()
            assert ours[0].get_scale() == theirs[0].get_scale(), options
        both.assert_alike(f"GradScaler({options})")


def test_everything_public_has_a_case() -> None:
    compared = {*OPTIMIZERS, "GradScaler", *(name.split()[0] for name in SCHEDULES)}
    compared |= {"Muon", "LBFGS"}  # in test_other_optimizers.py
    assert set(kiln.optim.__all__) - compared == {"Optimizer", "ParamGroup"}
    assert set(kiln.nn.utils.__all__) == {"clip_grad_norm_", "clip_grad_value_"}
