"""Activation checkpointing, and the moving average of weights."""

import copy
import gc
import os
import weakref

import kiln
import pytest
from kiln import nn


def block(momentum):
    norms = nn.BatchNorm1d(8, momentum=momentum), nn.InstanceNorm1d(6, track_running_stats=True)
    return nn.Sequential(nn.Linear(8, 8), *norms, nn.GELU(), nn.Dropout(0.3))


def train(call, device, compiled, dtype):
    """The state after three steps, and the next random number."""
    kiln.manual_seed(1)
    wide = kiln.float64 if dtype is None else kiln.float32
    model = nn.Sequential(block(0.1), block(None), nn.TransformerEncoderLayer(8, 2, 16)).to(device, wide)
    optimizer = kiln.optim.SGD(model.parameters(), 0.01)
    layers = [kiln.compile(layer) for layer in model] if compiled == "layers" else list(model)

    def forward(x):
        with kiln.autocast(dtype, enabled=dtype is not None):
            for layer in layers:
                x = call(layer, x)
        return x.to(wide).sin().sum()

    loss_of = kiln.compile(forward) if compiled == "forward" else forward

    def step(x):
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()

    run = kiln.compile(step, fixed=compiled == "fixed") if compiled in ("step", "fixed") else step
    for _ in range(3):
        run(kiln.randn(6, 8, dtype=wide, device=device))
    return [*model.state_dict().values(), kiln.rand(1)]


@pytest.mark.parametrize("dtype", [None, kiln.bfloat16])
@pytest.mark.parametrize("compiled", ["nothing", "layers", "forward", "step", "fixed"])
def test_training_ends_as_without_it(compiled, dtype, device):
    is_eager = compiled in ("nothing", "layers")  # a compiled function runs op by op inside a checkpoint
    expected = train(lambda layer, x: layer(x), device, "nothing" if is_eager else compiled, dtype)
    tolerance = 0 if is_eager else 0.1 if dtype else 1e-9
    for a, b in zip(train(nn.checkpoint, device, compiled, dtype), expected, strict=True):
        assert kiln.allclose(a, b, tolerance, tolerance)


def test_second_derivatives_captured_tensors_keywords_and_nesting(device):
    x, weight = (kiln.randn(4, 4, dtype=kiln.float64, device=device, requires_grad=True) for _ in range(2))

    def gradients(call):
        kiln.manual_seed(1)
        hidden = (x @ weight).tanh()

        def function(a, times, *, b):
            return {"y": [call(kiln.sin, kiln.dropout(a @ weight * hidden) * times), (b * a).exp()], "count": 2}

        y = call(function, hidden.cos(), 3, b=x)["y"]
        slope = kiln.grad((y[0] * y[1]).sum(), x, create_graph=True)[0]
        return [slope, *kiln.grad(slope.pow(2).sum(), [x, weight, hidden])]

    for a, b in zip(gradients(nn.checkpoint), gradients(lambda f, *args, **given: f(*args, **given)), strict=True):
        assert a.equal(b)


@pytest.mark.skipif("KILN_NO_CACHE" in os.environ, reason="needs the allocator's figures")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("has_products", [False, True])
def test_it_lowers_the_peak_of_memory(compiled, has_products, device):
    def layers():
        return [layer for _ in range(6) for layer in (nn.Linear(32, 32) if has_products else nn.Softmax(1), nn.Tanh())]

    model = nn.Sequential(nn.Linear(32, 32), *(nn.Sequential(*layers()) for _ in range(8))).to(device)
    x = kiln.randn(2048 if device == "cpu" else 65536, 32, device=device)  # far more than a GPU's workspaces

    def peak(call):
        def step(y):
            model.zero_grad()
            for part in model:
                y = call(part, y)
            y.sum().backward()

        if compiled:
            run = kiln.compile(step, overlap=False, regions=call is nn.checkpoint)  # a region alone saves much
            run(x)
            return run.stats().planned_bytes
        before = kiln.memory_stats(device).allocated_bytes
        kiln.reset_peak_memory(device)
        step(x)
        return kiln.memory_stats(device).peak_allocated_bytes - before

    assert peak(nn.checkpoint) < 0.5 * peak(lambda part, y: part(y))


def test_a_function_that_changes_is_an_error():
    layers, x = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()) for _ in range(2)], kiln.randn(3, 4)

    def fails(message, change):
        loss = nn.checkpoint(lambda y: layers[0](y), x).sum()
        with kiln.no_grad():
            change()
        with pytest.raises(kiln.Error, match=f"checkpoint.*{message}"):
            loss.backward()

    fails("other arguments", layers.reverse)
    fails(r"\[4\] that it uses was written in place", lambda: layers[0][0].bias.add_(1))
    fails(r"\[3, 4\] that it uses was written in place", lambda: x.add_(1))
    fails("recorded 3 ops in the forward pass and 2", layers[0].eval)
    fails("0 random draws", layers[0].train)


def test_it_runs_twice_and_lets_go_of_the_function():
    runs = []

    def function(x):
        runs.append(nn.is_recomputing())
        return x.sin().sin()

    x, alive = kiln.randn(5, requires_grad=True), weakref.ref(function)
    used, unused = nn.checkpoint(function, x), nn.checkpoint(function, x)
    used.sum().backward()
    del function, unused
    gc.collect()
    assert (runs, alive()) == ([False, False, True], None)


def test_moving_average(device):
    model = block(0.1).to(device)
    average = copy.deepcopy(model)
    expected = model[0].weight.detach().clone()
    update = kiln.compile(lambda decay: nn.update_moving_average(average, model, decay))
    for decay in (0.5, 0.9, 0.75):
        nn.init.normal_(model[0].weight)
        model(kiln.randn(6, 8, device=device))
        update(decay)
        expected = decay * expected + (1 - decay) * model[0].weight.detach()
    assert average[0].weight.allclose(expected, atol=1e-6)
    assert average[1].running_mean.equal(model[1].running_mean)
    with pytest.raises(kiln.Error, match=r"0\.weight is bf16"):
        nn.update_moving_average(average.bfloat16(), model, 0.9)
