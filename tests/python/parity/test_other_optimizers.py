"""Muon, L-BFGS, and optimizers of one's own."""

import math

import kiln
import numpy as np
import pytest
import torch

from .compare import assert_close, full_precision  # noqa: F401


def leaves(library, device, *shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return [library.tensor(rng.standard_normal(shape).astype(dtype)).to(device).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.02, "nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"weight_decay": 0, "ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 100.0},
    ],
)
def test_muon(options, device):
    shapes = (12, 40), (48, 16), (1, 5), (12, 40)  # those of one shape go together
    ours, theirs, first = (leaves(*side, *shapes, dtype="float32") for side in ((kiln, device), *[(torch, "cpu")] * 2))
    optimizers = kiln.optim.Muon(ours, **options), torch.optim.Muon(theirs, **options)
    rng = np.random.default_rng(1)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            gradient = rng.standard_normal(b.shape, np.float32)
            a.grad, b.grad = kiln.tensor(gradient).to(device), torch.tensor(gradient)
        for optimizer in optimizers:
            optimizer.step()
    for i, (a, b, start) in enumerate(zip(ours, theirs, first, strict=True)):
        difference = torch.tensor(a.detach().cpu().numpy()) - b
        assert difference.norm() < 0.05 * (b - start).norm()  # both work in bfloat16
        assert_close(
            optimizers[0].state_dict()[f"state.{i}.momentum_buffer"],
            optimizers[1].state[b]["momentum_buffer"],
            1e-5,
            "momentum",
        )
    with pytest.raises(kiln.Error, match=r"Muon: takes only matrices and filters, but parameter 1 is \[3\]"):
        kiln.optim.Muon(kiln.nn.Linear(2, 3).parameters())


def test_muon_takes_a_filter_as_a_matrix(device):
    start, gradient = np.random.default_rng(2).standard_normal((2, 8, 4, 3, 2), np.float32)
    theirs = torch.tensor(start).flatten(1).requires_grad_()
    theirs.grad = torch.tensor(gradient).flatten(1)
    torch.optim.Muon([theirs], lr=0.1).step()
    for layout in (kiln.Tensor.clone, kiln.to_channels_last):
        ours = layout(kiln.tensor(start).to(device)).requires_grad_()
        ours.grad = kiln.tensor(gradient).to(device)
        kiln.optim.Muon([ours], lr=0.1).step()
        difference = torch.tensor(ours.detach().cpu().numpy()).flatten(1) - theirs
        assert difference.norm() < 0.05 * (theirs - torch.tensor(start).flatten(1)).norm()


def rosenbrock(optimizer, a, b, calls):
    def closure():
        calls.append(None)
        optimizer.zero_grad()
        loss = (10 * (b - a * a) ** 2 + (1 - a) ** 2).sum()
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.1, "max_iter": 5},
        {"line_search_fn": "strong_wolfe", "max_iter": 6, "max_eval": 50},
        {"line_search_fn": "strong_wolfe", "max_iter": 8, "max_eval": 99, "history_size": 3, "lr": 30},
        {"line_search_fn": "strong_wolfe", "max_iter": 4, "max_eval": 99, "lr": 0.001},
        {"line_search_fn": "strong_wolfe", "tolerance_grad": 0.5, "tolerance_change": 1e-2},
    ],
)
def test_lbfgs(options, device):
    results = []
    for library, place in ((kiln, device), (torch, "cpu")):
        weights, calls = leaves(library, place, (2, 3), (3,), (4,)), []
        optimizer = library.optim.LBFGS(weights, **options)
        losses = [optimizer.step(rosenbrock(optimizer, *weights[:2], calls)).item() for _ in range(3)]
        results.append((weights, losses, len(calls)))
    (ours, *our_figures), (theirs, *their_figures) = results
    assert our_figures == [pytest.approx(their_figures[0], rel=1e-6), their_figures[1]]
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b, 1e-6, f"LBFGS({options})")


def test_lbfgs_backs_away_from_nan_or_undoes_the_step(device):
    def fit(**options):
        optimizer = kiln.optim.LBFGS([x], lr=100, max_eval=100, **options)

        def closure():
            optimizer.zero_grad()
            loss = (x - x.log()).sum()
            loss.backward()
            return loss

        optimizer.step(closure)

    x = kiln.tensor([5.0, 3.0], device=device, requires_grad=True)
    with pytest.raises(kiln.Error, match=r"LBFGS: the loss is -?nan .* so the step is undone"):
        fit()
    assert x.tolist() == [5, 3]
    fit(line_search_fn="strong_wolfe")
    assert x.tolist() == pytest.approx([1, 1], abs=1e-2)


class OwnAdam(kiln.optim.Optimizer):
    """It replaces one state, and writes the other and the parameter in place."""

    def __init__(self, params, lr=0.1, beta=0.9):
        super().__init__(params, {"lr": lr, "beta": beta}, state=["exp_avg", "exp_avg_sq"])

    def update(self, param, grad, state, group):
        state["exp_avg"] = group["beta"] * state["exp_avg"] + (1 - group["beta"]) * grad
        state["exp_avg_sq"] += 0.001 * (grad * grad - state["exp_avg_sq"])
        group["lr"] /= 1 - group["beta"] ** state["step"]
        param -= group["lr"] * state["exp_avg"] / ((state["exp_avg_sq"] / (1 - 0.999 ** state["step"])).sqrt() + 1e-8)


@pytest.mark.parametrize("form", ["eager", "compiled", "fixed"])
def test_an_optimizer_of_ones_own_counts_and_skips(form, device):
    ours, theirs = leaves(kiln, device, (3, 4), ()), leaves(torch, "cpu", (3, 4), ())
    optimizer = OwnAdam([{"params": ours[:1]}, {"params": ours[1:], "beta": 0.5}])
    peer = torch.optim.Adam([{"params": theirs[:1]}, {"params": theirs[1:], "betas": (0.5, 0.999)}], lr=0.1)
    scaler = kiln.optim.GradScaler(device)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale((ours[0] * ours[1]).sin().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()

    run = step if form == "eager" else kiln.compile(step, fixed=form == "fixed")
    for factor in (math.nan, 1, 1, math.inf, 1):
        run(kiln.tensor(float(factor), dtype=kiln.float64, device=device))
        if factor == 1:
            peer.zero_grad()
            (theirs[0] * theirs[1]).sin().sum().backward()
            peer.step()
    state = optimizer.state_dict()
    for i, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert_close(a, b, 1e-10, "a parameter")
        assert_close(state[f"state.{i}.exp_avg_sq"], peer.state[b]["exp_avg_sq"], 1e-10, "a state")
        assert state[f"state.{i}.step"].item() == 3


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda param, state: param.sum(), r"gave \[\] on cpu for the parameter, which is \[2\]"),
        (lambda param, state: 1.0, "gave a float as the new parameter"),
        (lambda param, state: state.update(velocity=param), "left the state .*velocity.* but declared"),
    ],
)
def test_a_faulty_rule_changes_nothing(rule, message):
    class Faulty(kiln.optim.Optimizer):
        def update(self, param, grad, state, group):
            return param + 1 if param.numel() == 1 else rule(param, state)

    weights = [kiln.zeros(1, requires_grad=True), kiln.zeros(2, requires_grad=True)]
    optimizer = Faulty(weights, {"lr": 1})
    sum(weight.sum() for weight in weights).backward()
    with pytest.raises((kiln.Error, TypeError), match=f"Faulty: .*{message}"):
        optimizer.step()
    assert (weights[0].item(), optimizer.state_dict()["state.0.step"].item()) == (0, 0)
