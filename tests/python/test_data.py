"""Datasets and batches."""

import gc
import itertools
import subprocess
import sys
import threading
from pathlib import Path

import kiln
import numpy as np
import pytest
from kiln import io


class Noisy(io.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return kiln.rand(2), np.full(3, index, np.float32), index


def as_lists(batches):
    return [[part.tolist() for part in batch] for batch in batches]


def test_the_seed_alone_decides_the_batches(device):
    passes = []
    for workers in (0, 1, 3):
        kiln.manual_seed(1)
        batches = io.batches(Noisy(), size=4, shuffle=True, num_workers=workers, device=device)
        passes.append([as_lists(batches), as_lists(batches), kiln.rand(1).item()])
        assert (len(batches), batches.epoch(), next(iter(batches))[0].device.type) == (3, 2, device)
    assert passes[0] == passes[1] == passes[2]
    assert passes[0][0] != passes[0][1]
    assert sorted(index for batch in passes[0][0] for index in batch[2]) == list(range(10))


def test_a_checkpoint_resumes_inside_a_pass(tmp_path):
    model = kiln.nn.Linear(1, 1)
    batches = io.batches(Noisy(), size=3, shuffle=True, num_workers=2)
    running = iter(batches)
    next(running)
    kiln.Checkpoint(model, batches=batches).save(tmp_path / "run")
    wanted = as_lists(running) + as_lists(batches)
    resumed = io.batches(Noisy(), size=3, shuffle=True)
    kiln.Checkpoint(model, batches=resumed).load(tmp_path / "run")
    assert as_lists(resumed) + as_lists(resumed) == wanted


def test_a_batch_has_the_form_of_its_samples():
    x = kiln.arange(3)
    assert [batch.tolist() for batch in io.batches(x, size=2)] == [[0, 1], [2]]
    assert as_lists(io.batches(x, -x, size=2, drop_last=True)) == [[[0, 1], [0, -1]]]
    assert [batch.tolist() for batch in io.batches(io.Subset(np.arange(5.0), x.flip(0)), size=3)] == [[2, 1, 0]]
    texts = [{"tokens": np.arange(1, n + 1), "length": n} for n in (1, 3, 5)]
    found = [(b["tokens"].tolist(), b["length"].tolist()) for b in io.batches(texts, size=2, buckets=[4, 6])]
    assert found == [([[1, 0, 0, 0], [1, 2, 3, 0]], [1, 3]), ([[1, 2, 3, 4, 5, 0]], [5])]
    pairs = [(7, np.ones(n, np.int64)) for n in (1, 2)]
    assert as_lists(io.batches(pairs, size=2, pad_values=[None, -100])) == [[[7, 7], [[1, -100], [1, 1]]]]
    for wrong in [((x, x),), (x, 2), ("folder",), (iter([1]),)]:
        with pytest.raises(TypeError, match="batches"):
            io.batches(*wrong)


def test_a_samples_exception_reaches_the_loop():
    class Faulty(Noisy):
        def __getitem__(self, index):
            return {i: i for i in range(5)}[index]

    seen = []
    with pytest.raises(KeyError) as caught:
        for batch in io.batches(Faulty(), size=2, num_workers=3):
            seen += batch.tolist()
    assert (seen, caught.value.args, caught.value.__notes__) == ([0, 1, 2, 3], (5,), ["batches: this was sample 5"])


def test_a_pass_may_end_on_a_worker_or_with_the_program():
    dropped, collected = threading.Event(), threading.Event()

    class Collecting(Noisy):
        def __getitem__(self, index):
            if index == 1:
                dropped.wait()
                gc.collect()
                collected.set()
            return index

    cycle = [iter(io.batches(Collecting(), num_workers=2))]
    cycle.append(cycle)
    assert next(cycle[0]).item() == 0
    del cycle
    dropped.set()
    assert collected.wait(60)
    program = "import kiln; i = iter(kiln.io.batches(range(10**6), size=999, num_workers=3)); print(next(i)[5].item())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "5\n"


def test_arrays_of_any_type_and_order_give_numpys_rows(tmp_path):
    values = np.random.default_rng(0).integers(200, size=(6, 2, 3))
    for dtype, order, shape in itertools.product(["<f4", ">f8", "u2", "?", "u1"], "CF", [(36,), (6, 2, 3)]):
        array = np.array(values.reshape(shape), dtype, order=order)
        np.save(tmp_path / "x.npy", array)
        data = io.ArrayDataset(tmp_path / "x.npy")
        assert [row.tolist() for (row,) in data] == io.map_tensor(tmp_path / "x.npy").tolist() == array.tolist()
        assert (data.rows(2, 5)[0].tolist(), data[-1][0].tolist()) == (array[2:5].tolist(), array[-1].tolist())
    io.save(tmp_path / "both", {"x": kiln.arange(3), "y": kiln.ones(3, 1)})
    data = io.ArrayDataset(tmp_path / "both", names=["y", "x"])
    assert as_lists(io.batches(io.Subset(data, [2, 0]), size=2, num_workers=2)) == [[[[1], [1]], [2, 0]]]
    assert io.map_tensors(tmp_path / "both", "x")["x"].tolist() == [0, 1, 2]


def test_a_subclass_of_a_built_in_dataset_is_obeyed(tmp_path):
    class Windows(io.ArrayDataset):
        def __len__(self):
            return super().__len__() // 3

        def __getitem__(self, index):
            return self.rows(3 * index, 3 * index + 3)

    np.save(tmp_path / "tokens.npy", np.arange(7, dtype=np.uint16))
    assert as_lists(io.batches(Windows(tmp_path / "tokens.npy"), size=2)) == [[[[0, 1, 2], [3, 4, 5]]]]


def test_memory_stays_flat_over_a_large_file(tmp_path):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (4096, 1 << 16))  # 256 MiB, sparse on the disk
    script = Path(__file__).resolve().parents[2] / "bench/data/loader.py"
    command = [sys.executable, "-B", script, "--peaks-of", tmp_path / "x.npy", "--workers", "2"]
    peaks = [int(word) for word in subprocess.check_output(command, text=True).split()]
    assert len(peaks) == 6
    assert peaks[-1] - peaks[0] < 32
