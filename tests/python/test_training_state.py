"""What a run keeps between steps, and through a save and a load."""

import kiln
import numpy as np
import pytest
from kiln import nn, optim


@pytest.mark.parametrize("wrap", [lambda step: step, kiln.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])
def test_16_bit_weights_follow_pytorchs_in_float32(device, name, dtype, wrap):
    torch = pytest.importorskip("torch")
    ours, theirs = nn.Parameter(kiln.ones(9, dtype=getattr(kiln, dtype), device=device)), torch.ones(9)
    ours.grad, theirs.grad = kiln.ones_like(ours), torch.ones(9)
    steps = wrap(getattr(optim, name)([ours], lr=2e-4).step), getattr(torch.optim, name)([theirs], lr=2e-4).step
    for step in steps * 200:
        step()
    assert ours.tolist() == theirs.to(getattr(torch, dtype)).tolist() != [1] * 9


def test_a_second_scheduler_multiplies_the_rates_that_were_given():
    optimizer = optim.SGD([{"params": nn.Parameter(kiln.ones(1))} for _ in range(2)], lr=1)
    optim.Scheduler(optimizer, optim.warmup(3))
    optimizer.param_groups[1]["lr"] = 6
    assert optim.Scheduler(optimizer, optim.warmup(1)).get_last_lr() == [0.5, 3]


def test_a_loaded_scheduler_sets_the_rate(tmp_path):
    model = nn.Linear(1, 1)
    saved, direct, from_file, broken = (
        optim.Scheduler(optim.SGD(model.parameters(), lr=6), factor)
        for factor in [lambda step: 1 / (step + 1)] * 3 + [lambda step: 1 / (1 - step)]
    )
    saved.step()
    direct.load_state_dict(saved.state_dict())
    kiln.Checkpoint(model, scheduler=saved).save(tmp_path / "run")
    kiln.Checkpoint(model, scheduler=from_file).load(tmp_path / "run")
    with pytest.raises(ZeroDivisionError):
        kiln.Checkpoint(model, scheduler=broken).load(tmp_path / "run")
    assert [each.optimizer.lr() for each in (direct, from_file, broken)] == [3, 3, 6]


def test_momentum_follows_the_names(tmp_path):
    def build(names):
        model = nn.Module()
        for name in names:
            model.add_module(name, nn.Linear(1, 1, bias=False))
        optimizer = optim.SGD(model.parameters(), momentum=0.5)
        return model, optimizer, kiln.Checkpoint(model, optimizer=optimizer)

    model, optimizer, checkpoint = build(["left", "right"])
    (model.left.weight - model.right.weight).sum().backward()
    optimizer.step()
    checkpoint.save(tmp_path / "run")
    _, optimizer, checkpoint = build(["right", "left"])
    checkpoint.load(tmp_path / "run")
    assert [optimizer.state_dict()[f"state.{i}.momentum_buffer"].item() for i in range(2)] == [-1, 1]


@pytest.mark.parametrize("wrap", [lambda step: step, kiln.compile], ids=["eager", "compiled"])
def test_training_goes_on_after_many_bad_batches(device, wrap):
    weight = nn.Parameter(kiln.ones(1, 1, device=device))
    optimizer, scaler = optim.SGD([weight], lr=0.125), optim.GradScaler(device)

    @wrap
    def step(x):
        optimizer.zero_grad()
        with kiln.autocast(device, kiln.float16):
            scaler.scale(kiln.linear(x, weight).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    for x in [np.nan] * 80 + [1.0] * 4:
        step(kiln.tensor([[x]]).to(device))
    assert (weight.item(), scaler.get_scale()) == (0.5, 1)


@pytest.mark.parametrize("strict", [True, False])
def test_a_count_of_batches_may_be_absent_but_not_a_fraction(strict):
    model = nn.Sequential(nn.BatchNorm1d(1))
    state = {f"0.{name}": kiln.tensor([3.0]) for name in ("weight", "bias", "running_mean", "running_var")}
    with pytest.raises(kiln.Error, match=r"0\.num_batches_tracked has the value 2\.75"):
        model.load_state_dict({**state, "0.num_batches_tracked": kiln.tensor(2.75)}, strict)
    assert model[0].running_var.item() == 1
    assert model.load_state_dict(state, strict) == ([], [])
    assert model[0].running_var.item() == 3


def test_nan_weights_do_not_replace_a_checkpoint(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", kiln.tensor([0, -np.inf]))
    kiln.Checkpoint(model).save(tmp_path / "run")
    good = (tmp_path / "run").read_bytes()
    model.bias.detach().fill_(np.nan)
    with pytest.raises(kiln.Error, match="bias holds NaN"):
        kiln.Checkpoint(model).save(tmp_path / "run")
    assert (tmp_path / "run").read_bytes() == good
