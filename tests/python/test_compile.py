"""kiln.compile."""

import collections
import copy
import gc
import subprocess
import sys
import threading
import weakref

import kiln
import numpy as np
import pytest
from kiln import nn, optim


def array(tensor):
    return tensor.detach().cpu().numpy()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.body(x)) * (1 if self.training else 2)


def train(device, wrap):
    """The losses of a run in which everything that guards a plan changes."""
    kiln.manual_seed(0)
    points = np.random.default_rng(0).normal(size=(64, 2))
    x, y = kiln.tensor(points).to(device), kiln.tensor((points[:, 0] * points[:, 1] > 0).astype(np.int64)).to(device)
    net = Net().to(device, kiln.float64)
    optimizer = optim.AdamW(net.parameters(), lr=0.1)
    scheduler = optim.Scheduler(optimizer, optim.cosine(100))

    @wrap
    def step(x, y):
        optimizer.zero_grad()
        loss = kiln.cross_entropy(net(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1)
        optimizer.step()
        return loss

    def replace_head():
        net.head = nn.Linear(16, 2, device=device, dtype=kiln.float64)

    changes = {
        40: net.eval,
        42: net.train,
        44: lambda: setattr(net, "training", False),
        46: lambda: net.body.requires_grad_(False),
        48: replace_head,
        50: lambda: optimizer.add_param_group({"params": net.head.parameters()}),
        52: lambda: net.body.append(nn.ReLU()),
        54: lambda: setattr(net.head, "bias", None),
    }
    losses = []
    for number in range(57):
        changes.get(number, lambda: None)()
        rows = 20 if number == 56 else 64
        losses.append(step(x[:rows], y[:rows]).item())
        scheduler.step()
    return losses, step


@pytest.mark.parametrize("fixed", [False, True])
def test_a_compiled_run_is_the_eager_one(device, fixed):
    eager, _ = train(device, lambda step: step)
    compiled, step = train(device, kiln.compile(fixed=fixed))
    assert eager[39] < eager[0] / 2
    np.testing.assert_allclose(compiled, eager, rtol=1e-5)
    assert step.stats().traces <= 10  # the first, eight changes, and the new head's gradients, which nothing drops
    assert "body.0" in step.explain()


def test_a_fixed_step_skips_its_python(device):
    traced = []
    double = kiln.compile(rewrite=False, fixed=True)(lambda x: traced.append(1) or x * 2)
    results = [double(kiln.full((1,), float(i), device=device)) for i in range(3)]
    assert [result.item() for result in results] == [0, 2, 4]
    assert (len(traced), double.stats().plans, double.stats().is_graph) == (1, 1, device == "cuda")


@pytest.mark.parametrize("fixed", [False, True])
def test_each_plan_has_its_own_form_of_result(fixed):
    Pair = collections.namedtuple("Pair", "first second")

    @kiln.compile(fixed=fixed)
    def step(x=None, y=None):
        """Its docstring."""
        if x is None:
            return None if y is None else {"y": [y + 1, None], "pair": Pair(y + 2, ())}
        return x + 1 if y is None else (x + y,)

    one = kiln.tensor(1.0)
    for _ in range(2):
        assert step() is None
        assert step(one).item() == 2
        assert [part.item() for part in step(one, y=one)] == [2]
        result = step(y=one)
        assert (result["y"][0].item(), result["y"][1], result["pair"].first.item()) == (2, None, 3)
    assert (step.__name__, step.__doc__, step.stats().traces) == ("step", "Its docstring.", 4)


def test_modules_methods_and_nested_steps():
    class Scaled(nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.register_buffer("factor", kiln.tensor(factor))

        @kiln.compile
        def forward(self, x):
            return x * self.factor

    two, three, one = Scaled(2.0), Scaled(3.0), kiln.tensor(1.0)
    assert [module(one).item() for module in (two, three, two)] == [2, 3, 2]
    assert two.forward.stats().traces == 1
    twin = copy.deepcopy(two)
    twin.factor.fill_(5)
    assert kiln.compile(nn.Sequential(two, three, twin))(input=one).item() == 30


@pytest.mark.parametrize(
    ("fixed", "error", "message", "mistake"),
    [
        (False, ZeroDivisionError, "division", lambda net, loss: 1 / 0),
        (False, kiln.Error, "item", lambda net, loss: loss.item()),
        (True, kiln.Error, "item", lambda net, loss: loss.item()),
        (True, kiln.Error, "eval", lambda net, loss: net.eval()),
        (True, kiln.Error, "replacing bias", lambda net, loss: setattr(net.head, "bias", nn.Parameter(loss))),
        (True, TypeError, "returns tensors.* got float", lambda net, loss: 1.5),
    ],
)
def test_a_failed_trace_leaves_things_as_they_were(device, fixed, error, message, mistake):
    net, x = Net().to(device), kiln.randn(4, 2, device=device)
    optimizer, mistakes = optim.Adam(net.parameters()), [mistake]

    @kiln.compile(fixed=fixed)
    def step(x):
        loss = kiln.sum(net(x))
        loss.backward()
        optimizer.step()
        return mistakes.pop()(net, loss) if mistakes else loss

    before = {name: array(tensor).copy() for name, tensor in net.state_dict().items()}
    with pytest.raises(error, match=message):
        step(x)
    np.testing.assert_equal({name: array(tensor) for name, tensor in net.state_dict().items()}, before)
    assert net.training
    assert all(p.grad is None for p in net.parameters())
    assert np.isfinite(step(x).item())
    assert not np.array_equal(array(net.head.bias), before["head.bias"])


def test_the_arguments_of_a_fixed_step_are_tensors():
    with pytest.raises(TypeError, match="takes tensors and None, but got float"):
        kiln.compile(kiln.relu, fixed=True)(1.0)
    with pytest.raises(kiln.Error, match="no plan before its first call"):
        kiln.compile(kiln.relu).explain()


def test_a_compiled_module_is_the_module(device):
    block, head = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), nn.Linear(3, 1)
    twin = copy.deepcopy(nn.Sequential(block, head)).to(device)
    model = nn.Sequential(kiln.compile(block), head).to(device)
    assert list(model.state_dict()) == list(twin.state_dict())
    assert isinstance(model[0], nn.Sequential)
    assert isinstance(model[0], kiln.Compiled)
    x = kiln.randn(5, 2, device=device)
    for each in (model, twin):
        optimizer = optim.SGD(each.parameters(), lr=0.1)
        for number in range(4):
            each.train(number != 2)
            optimizer.zero_grad()
            each(x).pow(2).mean().backward()
            optimizer.step()
    for name, wanted in twin.state_dict().items():
        np.testing.assert_allclose(array(model.state_dict()[name]), array(wanted), atol=2e-3, err_msg=name)
    other = copy.deepcopy(model).eval()
    assert (other[0].training, block.training, other[0].stats().traces) == (False, True, 0)
    assert other[0][0].weight is not block[0].weight


def test_python_state_is_followed(device):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("value", kiln.zeros((), device=device))
            self.history = []

        def forward(self, batch, rate, name="x"):
            self.value = (1 - rate) * self.value + rate * batch[name]
            self.history.append(self.value)
            return {"value": self.value, "calls": len(self.history)}

    average, wanted = kiln.compile(Average()), [0.0]
    for number in range(1, 20):
        result = average({"y": kiln.tensor(float(number), device=device)}, 1 / (number + 1), name="y")
        wanted.append(wanted[-1] + (number - wanted[-1]) / (number + 1))
        assert result["calls"] == number
    np.testing.assert_allclose([value.item() for value in average.history], wanted[1:], rtol=1e-5)
    assert average.stats().traces == 2


def test_a_step_may_freeze_a_network_and_step_its_schedule(device):
    maker, judge = nn.Linear(1, 1, device=device), nn.Linear(1, 1, device=device)
    optimizer = optim.SGD([maker.bias], lr=1.0)
    scheduler = optim.Scheduler(optimizer, optim.step_decay(1, 0.5))

    @kiln.compile
    def step(x):
        optimizer.zero_grad()
        judge.requires_grad_(False)
        judge(maker(x)).sum().backward()
        judge.requires_grad_(True)
        optimizer.step()
        scheduler.step()

    start = maker.bias.item()
    for _ in range(3):
        step(kiln.ones(1, 1, device=device))
    assert judge.weight.grad is None
    assert maker.bias.item() == pytest.approx(start - 1.75 * judge.weight.item(), abs=1e-3)


def test_a_fixed_step_refuses_an_assigned_variable():
    total = kiln.zeros(())

    @kiln.compile(fixed=True)
    def add(x):
        nonlocal total
        total = total + x

    with pytest.raises(kiln.Error, match="assigned another to its variable"):
        add(kiln.ones(()))


def test_a_replay_releases_the_gil():
    step, x = kiln.compile(lambda x: x @ x), kiln.ones(256, 256)
    step(x)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that the other thread runs only when this one lets it
    try:
        go.set()
        assert any(step(x) is not None and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_take_turns():
    step, wrong = kiln.compile(lambda x: kiln.sum(x * 2)), []

    def work(size):
        x = kiln.ones(size)
        wrong.extend(size for _ in range(200) if step(x).item() != 2 * size or step.stats().plans > 4)

    threads = [threading.Thread(target=work, args=(size,)) for size in (1, 2, 3, 4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (wrong, step.stats().traces) == ([], 4)


def test_a_cycle_through_a_step_is_collected():
    net = Net()
    net.step = kiln.compile(net.forward)
    net.step(kiln.ones(3, 2))
    gone = weakref.ref(net)
    del net
    gc.collect()
    assert gone() is None


def test_the_process_exits_while_a_thread_replays():
    program = """
import threading, kiln
step, started = kiln.compile(kiln.nn.Linear(64, 64)), threading.Event()
def work():
    for rows in range(10**9):
        step(kiln.ones(rows % 20 + 1, 64))
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait(30)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
