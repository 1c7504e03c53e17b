"""Optimizers, schedules, loss scaling and checkpoints."""

import gc
import weakref

import kiln
import numpy as np
import pytest
from kiln import nn, optim


@pytest.mark.parametrize(
    ("name", "options", "special"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}, {"dampening": 0, "nesterov": True}),
        ("Adam", {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}, {"betas": (0.5, 0.6)}),
        ("AdamW", {}, {"weight_decay": 0.5, "lr": 0.03}),
    ],
)
def test_groups_step_as_pytorchs_do(device, name, options, special):
    torch = pytest.importorskip("torch")
    start = np.random.default_rng(0).normal(size=(2, 5))
    results = []
    for library, place in ((kiln, device), (torch, "cpu")):
        a, b = (library.nn.Parameter(library.tensor(row).to(place)) for row in start)
        optimizer = getattr(library.optim, name)([{"params": [a]}, {"params": b, **special}], lr=0.1, **options)
        for _ in range(5):
            optimizer.zero_grad()
            library.sum(a * a * b).backward()
            optimizer.step()
            optimizer.param_groups[1]["lr"] *= 0.5
        results.append([p.detach().cpu().numpy() for p in (a, b)])
    np.testing.assert_allclose(*results, atol=1e-10)


def test_mistakes_are_refused():
    p = nn.Parameter(kiln.ones(2))
    optimizer = optim.SGD([p])
    for error, message, mistake in [
        (ValueError, "no parameters", lambda: optim.SGD(iter([]))),
        (TypeError, "in order", lambda: optim.SGD(p)),
        (TypeError, "parameter 0 is a tuple", lambda: optim.Adam([("name", p)])),
        (TypeError, "no option 'momentun'", lambda: optim.SGD([{"params": [p], "momentun": 0.9}])),
        (TypeError, "Adam: betas cannot be 0.9", lambda: optim.Adam([p], betas=0.9)),
        (kiln.Error, "lr", lambda: optim.AdamW([p], lr=-1)),
        (kiln.Error, "in group 0 too", lambda: optimizer.add_param_group({"params": [p]})),
        (TypeError, "only a group's 'lr'", lambda: optimizer.param_groups[0].__setitem__("momentum", 0.9)),
    ]:
        with pytest.raises(error, match=message):
            mistake()
    assert len(optimizer.param_groups) == 1


def test_schedules():
    schedule = optim.warmup(2, 0).then(optim.Schedule(lambda step: 3 + step, 1)).then(optim.cosine(2, 0.5))
    scheduler = optim.Scheduler(optim.SGD([nn.Parameter(kiln.ones(1))], lr=2), schedule)
    del schedule
    gc.collect()  # the scheduler keeps the optimizer and the function alive
    rates = []
    for _ in range(6):
        rates += scheduler.get_last_lr()
        scheduler.step()
    assert rates == pytest.approx([0, 1, 6, 2, 1.5, 1])
    assert optim.step_decay(2, 0.5)(5) == 0.25
    cycle = optim.one_cycle(10, pct_start=0.5, div_factor=5, final_div_factor=2, linear=True)
    assert [cycle(step) for step in (0, 1, 4, 9)] == pytest.approx([0.2, 0.4, 1, 0.1])


def test_a_schedule_that_raises_changes_nothing():
    scheduler = optim.Scheduler(optim.SGD([nn.Parameter(kiln.ones(1))], lr=2), lambda step: 1 / (1 - step))
    with pytest.raises(ZeroDivisionError):
        scheduler.step()
    assert (scheduler.step_count, scheduler.optimizer.lr()) == (0, 2)


def test_a_cycle_through_a_schedule_is_collected():
    class Trainer:
        def __init__(self):
            self.factor = 1
            self.scheduler = optim.Scheduler(optim.SGD([nn.Parameter(kiln.ones(1))]), lambda _: self.factor)

    gone = weakref.ref(Trainer())
    gc.collect()
    assert gone() is None


@pytest.mark.parametrize("wrap", [lambda step: step, kiln.compile], ids=["eager", "compiled"])
def test_the_scaler_skips_an_overflow(device, wrap):
    p = nn.Parameter(kiln.ones(1, device=device))
    optimizer = optim.SGD([p], lr=0.5)
    scaler = optim.GradScaler(device, init_scale=8, growth_factor=4, backoff_factor=0.5, growth_interval=2)

    @wrap
    def step(x):
        optimizer.zero_grad()
        scaler.scale(kiln.sum(p * x)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()

    seen = []
    for x in (np.inf, 1.0, 1.0):
        step(kiln.tensor([x]).to(device))
        seen.append((p.item(), scaler.get_scale()))
    assert seen == [(1, 4), (0.5, 4), (0, 16)]


def make_run(device, seed):
    kiln.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3), nn.Linear(4, 1)).to(device)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    scheduler, count = optim.Scheduler(optimizer, optim.cosine(4)), kiln.tensor(0)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            kiln.sum(model(kiln.randn(5, 3, device=device))).backward()
            optimizer.step()
            scheduler.step()
            count.copy_(count + 1)
        return count.item(), [p.detach().cpu().numpy().tolist() for p in model.parameters()]

    parts = {"optimizer": optimizer, "scheduler": scheduler, "count": count}
    return train, model, kiln.Checkpoint(model, scaler=optim.GradScaler(device), other=nn.LayerNorm(2), **parts)


def test_a_checkpoint_resumes_bit_for_bit(device, tmp_path):
    path = tmp_path / "run.safetensors"
    train, model, checkpoint = make_run(device, 0)
    train(2)
    checkpoint.save(path, {"note": "half way"})
    saved = model[0].weight.detach().cpu().numpy().copy()
    expected = train(2)

    train, model, checkpoint = make_run(device, 1)
    checkpoint.load(path)
    assert train(2) == expected
    assert kiln.io.load_metadata(path)["note"] == "half way"
    assert kiln.load_weights(model[:1], path, strict=False) == ([], ["2.bias", "2.weight"])
    np.testing.assert_array_equal(model[0].weight.detach().cpu().numpy(), saved)
    with pytest.raises(TypeError, match="epoch is a int"):
        kiln.Checkpoint(model, epoch=3)


def test_an_optimizers_state_passes_through_a_file(tmp_path):
    first, second = (optim.Adam([nn.Parameter(kiln.ones(2))], lr=lr) for lr in (0.5, 0.1))
    first.param_groups[0]["params"][0].grad = kiln.ones(2)
    first.step()
    kiln.io.save(tmp_path / "adam.safetensors", first.state_dict())
    second.load_state_dict(kiln.io.load(tmp_path / "adam.safetensors"))
    assert second.lr() == 0.5
    np.testing.assert_allclose(second.state_dict()["state.0.exp_avg"].numpy(), [0.1, 0.1], rtol=1e-6)


def test_an_optimizer_with_no_rule_is_refused():
    class Lion(optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

    with pytest.raises(TypeError, match="Lion: an optimizer of your own needs a method `update`"):
        Lion(nn.Linear(2, 1).parameters())
