"""Sharing memory with NumPy and PyTorch."""

import gc
import subprocess
import sys
import threading
import weakref

import kiln
import numpy as np
import pytest


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture
def slow_fill(device, torch):
    """Queues a fill on PyTorch's current stream, behind a pause so long that work which does not wait comes first."""
    if device != "cuda":
        pytest.skip("only a GPU has streams")
    # Loading a kernel or allocating may wait for the whole GPU, which would hide a missing wait.
    warm = torch.zeros(1024, device="cuda").fill_(1)
    kiln.from_dlpack(warm).clone().fill_(2)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()

    def fill(x, value):
        torch.cuda._sleep(200_000_000)
        x.fill_(value)

    return fill


class Legacy:
    """A producer from before DLPack 1."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "int32", "uint8", "bool"])
@pytest.mark.parametrize("producer", [lambda x: x, Legacy], ids=["versioned", "legacy"])
def test_numpy_views_go_there_and_back_without_a_copy(dtype, producer):
    array = (np.arange(24) % 5).astype(dtype).reshape(4, 6)
    for view in (array, array.T, array[1:, 1::2], array[2, 3, ...], array[:0], array[:1][::-1]):
        tensor = kiln.from_dlpack(producer(view), copy=False)
        np.testing.assert_array_equal(tensor.numpy(), view, strict=True)
        back = np.from_dlpack(producer(tensor))
        np.testing.assert_array_equal(back, view, strict=True)
        assert view.size == 0 or back.ctypes.data == view.ctypes.data


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"])
def test_pytorch_views_go_there_and_back_without_a_copy(dtype, device, torch):
    whole = (torch.arange(24, device=device) % 5).to(getattr(torch, dtype)).view(4, 6)
    for view in (whole, whole.T, whole[1:, 1::2], whole[2, 3], whole[:0], whole[0].expand(3, 6)):
        tensor = kiln.from_dlpack(view, copy=False)
        assert (tensor.dtype, tensor.device) == (kiln.dtype(dtype), kiln.device(device))
        np.testing.assert_array_equal(tensor.numpy(), view.double().cpu().numpy())
        back = torch.from_dlpack(tensor)
        assert (back.dtype, back.device) == (view.dtype, view.device)
        assert torch.equal(back, view)
        assert view.numel() == 0 or back.data_ptr() == view.data_ptr()


def test_writes_show_on_both_sides(device, torch):
    theirs = torch.zeros(3, device=device)
    kiln.from_dlpack(theirs)[1:].fill_(2)
    assert theirs.tolist() == [0, 2, 2]
    ours = kiln.zeros([3], device=device)
    torch.from_dlpack(ours)[:1] += 5
    assert ours.numpy().tolist() == [5, 0, 0]


def test_an_import_holds_the_array_until_its_last_view_goes_on_any_thread():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    views = [kiln.from_dlpack(array)[2:]]
    del array
    gc.collect()
    assert alive() is not None
    assert views[0].numpy().tolist() == [2, 3]
    thread = threading.Thread(target=views.clear)
    thread.start()
    thread.join()
    assert alive() is None


def test_the_tape_frees_an_array_while_the_gil_is_released():
    array = np.arange(3.0)
    alive = weakref.ref(array)
    weight = kiln.tensor(np.ones(3), requires_grad=True)
    loss = kiln.sum(weight * kiln.from_dlpack(array))
    del array
    assert alive() is not None
    loss.backward()
    assert alive() is None
    assert weight.grad.numpy().tolist() == [0, 1, 2]


def test_an_export_holds_the_memory_until_its_consumer_or_capsule_goes(device, torch):
    gc.collect()
    before = kiln.memory_stats(device).allocated_bytes
    for export in (torch.from_dlpack, lambda x: x.__dlpack__(), lambda x: x.__dlpack__(max_version=(1, 0))):
        held = export(kiln.ones([1024], device=device))
        assert kiln.memory_stats(device).allocated_bytes == before + 4096
        del held
        assert kiln.memory_stats(device).allocated_bytes == before


def test_shared_arrays_may_outlive_the_interpreter():
    script = "import kiln, numpy as np; a = kiln.from_dlpack(np.ones(3)); b = np.from_dlpack(a); c = a.__dlpack__()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_copies_only_when_asked_or_needed():
    array = np.arange(6.0).reshape(2, 3)
    for source, copy in ((array[:, ::-1], None), (np.broadcast_to(array, (2, 2, 3)), None), (array, True)):
        tensor = kiln.from_dlpack(source, copy=copy)
        np.testing.assert_array_equal(tensor.numpy(), source)
        assert not np.shares_memory(np.from_dlpack(tensor), array)
    with pytest.raises(BufferError, match="negative strides"):
        kiln.from_dlpack(array[::-1], copy=False)
    with pytest.raises(BufferError, match="read-only"):
        kiln.from_dlpack(np.broadcast_to(array, (2, 2, 3)), copy=False)
    assert not np.shares_memory(np.from_dlpack(kiln.from_dlpack(array), copy=True), array)


def test_moves_between_devices(device):
    tensor = kiln.from_dlpack(np.arange(3.0), device=device)
    assert tensor.__dlpack_device__() == ({"cpu": 1, "cuda": 2}[device], 0)
    assert kiln.from_dlpack(tensor.__dlpack__(dl_device=(1, 0))).device == kiln.device("cpu")
    assert np.from_dlpack(tensor, device="cpu").tolist() == [0, 1, 2]
    if device == "cuda":
        with pytest.raises(BufferError, match="copy is ruled out"):
            tensor.__dlpack__(dl_device=(1, 0), copy=False)


def test_the_protocols_arguments(device):
    tensor = kiln.ones([2], device=device)
    for version, name in ((None, '"dltensor"'), ((0, 8), '"dltensor"'), ((1, 0), "versioned"), ((2, 0), "versioned")):
        assert name in repr(tensor.__dlpack__(max_version=version))
    for stream in (None, -1, 1, 2) if device == "cuda" else (None, -1):
        assert kiln.from_dlpack(tensor.__dlpack__(stream=stream)).numpy().tolist() == [1, 1]
    for stream in (0, -2) if device == "cuda" else (0, 1):
        with pytest.raises(ValueError, match="stream"):
            tensor.__dlpack__(stream=stream)
    with pytest.raises(BufferError, match="device type 8"):
        tensor.__dlpack__(dl_device=(8, 0))


def test_refusals():
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(kiln.tensor(np.ones(2), requires_grad=True))
    with pytest.raises(BufferError, match="complex64"):
        kiln.from_dlpack(np.ones(2, np.complex64))
    with pytest.raises(BufferError, match="multiple of 4"):
        kiln.from_dlpack(np.frombuffer(bytearray(9), np.float32, offset=1), copy=False)
    capsule = np.ones(2).__dlpack__()
    kiln.from_dlpack(capsule)
    for source in (capsule, [1, 2]):
        with pytest.raises(TypeError, match="unused capsule"):
            kiln.from_dlpack(source)


def test_kiln_waits_for_the_producers_stream(slow_fill, torch):
    theirs = torch.zeros(1024, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        slow_fill(theirs, 7)
        ours = kiln.from_dlpack(theirs)
    assert (ours.numpy() == 7).all()


def test_the_consumers_stream_waits_for_kiln(slow_fill, torch):
    ours, side = kiln.zeros([1024], device="cuda"), torch.cuda.Stream()
    early, late = torch.ones(1024, device="cuda"), torch.ones(1024, device="cuda")
    late.copy_(early)
    torch.cuda.synchronize()
    slow_fill(torch.from_dlpack(ours), 3)  # on the default stream, which is kiln's too
    ours.fill_(7)
    with torch.cuda.stream(side):
        unordered = torch.from_dlpack(ours.__dlpack__(stream=-1))
        early.copy_(unordered)
        ordered = torch.from_dlpack(ours)
        late.copy_(ordered)
    torch.cuda.synchronize()
    assert late.unique().tolist() == [7]
    assert early.unique().tolist() == [0], "the pause is too short to show a missing wait"


def test_memory_is_not_reused_while_the_consumer_still_writes(slow_fill, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        slow_fill(torch.from_dlpack(kiln.zeros([1024], device="cuda")), 7)
    successor = kiln.zeros([1024], device="cuda")
    torch.cuda.synchronize()
    assert (successor.numpy() == 0).all()


def test_the_producer_gets_its_memory_back_only_after_kilns_work(slow_fill, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        ours = kiln.from_dlpack(torch.zeros(1024, device="cuda"))
    slow_fill(torch.zeros(1024, device="cuda"), 1)
    ours.fill_(7)
    del ours
    assert torch.cuda.default_stream().query()


def test_pinned_memory_may_change_as_soon_as_its_upload_returns(slow_fill, torch):
    pinned = torch.ones(3 << 20).pin_memory()
    ours = kiln.from_dlpack(pinned, copy=False)
    assert ours.device == kiln.device("cpu")
    ours.to("cuda")  # so that the next allocation is cached
    slow_fill(torch.zeros(1024, device="cuda"), 1)
    uploaded = ours.to("cuda")
    pinned.zero_()
    assert (uploaded.numpy() == 1).all()
