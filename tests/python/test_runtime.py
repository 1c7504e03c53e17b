"""Gradients, modes, errors, threads and the interpreter's exit."""

import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import kiln
import pytest


def test_backward_accumulates_into_grad(device):
    x = kiln.tensor([1.0, 2.0], device=device, requires_grad=True)
    y = x * x
    assert (x.grad, x.is_leaf, y.is_leaf, y.detach().requires_grad) == (None, True, False, False)
    y.sum().backward(retain_graph=True)
    y.backward(kiln.tensor([1.0, 10.0], device=device))
    assert x.grad.tolist() == [4, 44]
    x.grad = None
    assert x.grad is None


def test_grad_differentiates_again(device):
    x, unused = (kiln.tensor(2.0, device=device, requires_grad=True) for _ in range(2))
    first, nothing = kiln.grad(x * x * x, [x, unused], create_graph=True, allow_unused=True)
    (second,) = kiln.grad([first], x, kiln.full_like(first, 10))
    assert (first.item(), second.item(), nothing, x.grad) == (12, 120, None, None)


def test_hooks_replace_gradients_until_removed(device):
    def double(gradient):
        return 2 * gradient

    x = kiln.ones(1, device=device, requires_grad=True)
    handle, reference = x.register_hook(double), weakref.ref(double)
    del double
    x.sum().backward()
    handle.remove()
    x.sum().backward()
    assert (x.grad.item(), reference()) == (3, None)
    x.register_hook(lambda gradient: 3)
    with pytest.raises(TypeError, match="not int"):
        x.sum().backward()


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt(), kiln.Error("mine")], ids=repr)
def test_an_exception_passes_through_the_library_intact(error):
    def fail(gradient):
        raise error

    x = kiln.ones(1, requires_grad=True)
    y = x * 2
    y.register_hook(fail)
    with pytest.raises(type(error)) as caught:
        y.backward()
    assert caught.value is error
    assert kiln.is_grad_enabled()


def test_errors_become_exceptions():
    with pytest.raises(RuntimeError, match=r"matmul.*\[2, 3\]") as caught:
        kiln.zeros(2, 3) @ kiln.zeros(2, 3)
    assert type(caught.value) is kiln.Error
    with pytest.raises(kiln.Error, match="reduction is 'average' but must be one of 'none', 'mean', 'sum'"):
        kiln.mse_loss(kiln.zeros(1), kiln.zeros(1), reduction="average")
    with pytest.raises(TypeError):
        kiln.relu([1.0])
    with pytest.raises(kiln.Error):
        kiln.relu(None)

    kiln.set_memory_limit("cpu", kiln.memory_stats("cpu").reserved_bytes + 2**20)
    try:
        with pytest.raises(kiln.OutOfMemory):
            kiln.empty(2**34)
    finally:
        kiln.set_memory_limit("cpu", None)


def test_grad_modes_nest_and_are_restored_after_an_exception():
    x = kiln.ones(1, requires_grad=True)
    with pytest.raises(KeyError), kiln.no_grad():
        with kiln.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(kiln.is_grad_enabled).result()
        raise KeyError
    with kiln.set_grad_enabled(False):
        assert not kiln.is_grad_enabled()
    assert kiln.is_grad_enabled()


@pytest.mark.parametrize("make", [lambda: kiln.no_grad, kiln.no_grad, lambda: kiln.set_grad_enabled(False)])
def test_modes_decorate_functions_and_generators(make):
    @make()
    def function(target):
        return target, kiln.is_grad_enabled()

    @make()
    def generator():
        try:
            yield (yield kiln.is_grad_enabled())
        finally:
            seen.append(kiln.is_grad_enabled())

    assert (function(target=1), function.__name__) == ((1, False), "function")
    running = generator()
    seen = [next(running), kiln.is_grad_enabled(), running.send("sent")]
    running.close()
    assert seen == [False, True, "sent", False]


def test_autocast(device):
    x = kiln.ones(2, 2, device=device)
    with kiln.autocast(device, dtype=kiln.bfloat16):
        assert (x @ x).dtype is kiln.autocast_dtype() is kiln.bfloat16
        with kiln.autocast(enabled=False):
            assert (x @ x).dtype is kiln.float32
    assert kiln.autocast(kiln.float16)(kiln.matmul)(x, x).dtype is kiln.float16
    with pytest.raises(kiln.Error, match="f64"), kiln.autocast(dtype=kiln.float64):
        pass
    assert kiln.autocast_dtype() is None
    assert kiln.best_autocast_dtype("cpu") is None and kiln.device("cpu").compute_capability() == 0


def test_autocast_takes_any_name_of_a_device_and_no_other():
    for name, dtype in [("cuda:1", kiln.float16), ("best", kiln.bfloat16), (kiln.device("cpu"), kiln.bfloat16)]:
        with kiln.autocast(name):
            assert kiln.autocast_dtype() is dtype
    with pytest.raises(TypeError, match="flaot16"), kiln.autocast("flaot16"):
        pass


def test_a_seed_or_a_state_repeats_the_draws(device):
    kiln.manual_seed(-1)
    first, state, second = kiln.rand(8, device=device), kiln.random_state(), kiln.rand(8, device=device)
    assert not first.equal(second)
    kiln.set_random_state(state)
    assert kiln.rand(8, device=device).equal(second)
    kiln.manual_seed(2**64 - 1)
    assert kiln.rand(8).equal(first.cpu())


def test_the_number_of_threads_can_be_set():
    before = kiln.get_num_threads()
    kiln.set_num_threads(before + 1)
    after = kiln.get_num_threads()
    kiln.set_num_threads(before)
    assert after == before + 1


@pytest.mark.parametrize("name", ["matmul", "backward", "numpy"])
def test_another_thread_runs_during_a_call(name):
    x = kiln.ones(200, 200, requires_grad=True)
    loss = (x @ x).sum()
    call = {"matmul": lambda: x @ x, "backward": lambda: loss.backward(retain_graph=True), "numpy": x.T.numpy}[name]
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(start.wait()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # from here on the other thread gets the GIL only if this one gives it up
    try:
        other.start()
        start.set()
        ran_meanwhile = any(call() is not ... and ran for _ in range(5000))
    finally:
        sys.setswitchinterval(interval)
        other.join()
    assert ran_meanwhile


def test_the_interpreter_exits_cleanly_whatever_is_alive(device):
    program = f"""
        import threading, kiln
        kept = kiln.ones(4, device="{device}", requires_grad=True)
        kept.register_hook(lambda gradient: kept)
        graph = (kept * kept).sum()
        kiln.no_grad().__enter__()

        def train(started):
            x = kiln.ones(64, 64, device="{device}", requires_grad=True)
            while True:
                y = x @ x
                y.register_hook(lambda gradient: gradient * 2)
                y.sum().backward()
                started.set()

        for started in [threading.Event() for _ in range(3)]:
            threading.Thread(target=train, args=[started], daemon=True).start()
            assert started.wait(60)
    """
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(program)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
