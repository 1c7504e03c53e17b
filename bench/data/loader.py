"""Measures `io.batches`: its memory on data ten times a cap, and its rate beside PyTorch's DataLoader.

The data is made in a temporary folder, and is then in the system's cache, so no figure depends on the disk. Memory is
the peak resident size of a fresh process, which counts mapped pages and Python itself. A rate is the best of some
passes. The processor time is that pass's too, for all threads and worker processes together.
"""

import argparse
import importlib.util
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import kiln
import numpy as np
from kiln import io

MIB = 1 << 20
PHOTO, ROW = (3, 375, 500), (3, 64, 64)  # a usual size in ImageNet, and a row of an array
SIDE, BATCH, CLASSES, DISTINCT_PHOTOS = 224, 32, 4, 32


def make_photos(folder: Path, count: int) -> None:
    """Noise at several scales, which packs about as a photograph does. Past the first few, the files are links."""
    for i in range(count):
        path = folder / str(i % CLASSES) / f"{i}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if i >= DISTINCT_PHOTOS:
            os.link(folder / str(i % CLASSES) / f"{i % DISTINCT_PHOTOS}.jpg", path)
            continue
        layers = [io.resize(kiln.randint(256, (3, side, side)).byte(), PHOTO[1:]) for side in (4, 16, 64, 256)]
        io.save_image(path, kiln.stack(layers).float().mean(0) / 255, quality=90)


def make_array(path: Path, rows: int) -> None:
    block = np.random.default_rng(0).integers(256, size=(256, *ROW), dtype=np.uint8)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (rows, *ROW)})
        for start in range(0, rows, len(block)):
            file.write(block[: rows - start].tobytes())


def kiln_batches(path: Path, workers: int) -> io.Batches:
    dataset = io.ImageFolder(path, size=SIDE) if path.is_dir() else io.ArrayDataset(path)
    return io.batches(dataset, size=BATCH, shuffle=True, num_workers=workers)


def torch_batches(path: Path, workers: int) -> Iterable[Any]:
    import torch
    from torchvision import datasets, transforms  # type: ignore[import-untyped]

    class Rows(torch.utils.data.Dataset[Any]):
        def __init__(self) -> None:
            self.array = np.load(path, mmap_mode="c")

        def __len__(self) -> int:
            return len(self.array)

        def __getitem__(self, index: int) -> Any:
            return (torch.from_numpy(self.array[index]),)

    torch.set_num_threads(1)
    steps = transforms.Compose([transforms.Resize(SIDE), transforms.CenterCrop(SIDE), transforms.PILToTensor()])
    dataset = datasets.ImageFolder(path, steps) if path.is_dir() else Rows()
    return torch.utils.data.DataLoader(dataset, batch_size=BATCH, shuffle=True, num_workers=workers)


def print_peaks(path: Path, workers: int) -> None:
    """The peak in MiB before a pass, and after each fifth of it."""
    batches = kiln_batches(path, workers)

    def peak() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024

    marks = {len(batches) * fifth // 5 for fifth in range(1, 6)}
    print(peak(), *[peak() for done, _ in enumerate(batches, 1) if done in marks])


def show_memory(folder: Path, cap: int, workers: int) -> bool:
    """Whether the peaks stayed under the cap."""
    make_array(folder / "large.npy", math.ceil(10 * cap * MIB / math.prod(ROW)))
    make_photos(folder / "large", math.ceil(10 * cap * MIB / math.prod(PHOTO)))
    print(f"Peak memory in MiB, with {workers} workers and a cap of {cap} MiB, on data of {10 * cap} MiB")
    print(f"{'':24}" + "".join(f"{share:>6}%" for share in range(0, 101, 20)))
    peaks: list[int] = []
    for label, name in ((".npy rows", "large.npy"), ("JPEG files, as decoded", "large")):
        command = [sys.executable, "-B", __file__, "--peaks-of", str(folder / name), "--workers", str(workers)]
        found = [int(word) for word in subprocess.check_output(command, text=True).split()]
        print(f"{label:24}" + "".join(f"{peak:7}" for peak in found), flush=True)
        peaks += found
    (folder / "large.npy").unlink()
    return max(peaks) <= cap


def rate_of(batches: Iterable[Any], passes: int) -> str:
    results = []
    for _ in range(passes):
        start, used = time.perf_counter(), sum(os.times()[:4])
        count = sum(len(batch[0]) for batch in batches)
        results.append((count / (time.perf_counter() - start), (sum(os.times()[:4]) - used) / count))
    rate, seconds = max(results)
    return f"{rate:12.0f}{seconds * 1e6:10.1f}"


def show_rates(folder: Path, given: argparse.Namespace) -> None:
    make_photos(folder / "photos", given.pictures)
    make_array(folder / "rows.npy", 32 * given.pictures)
    has_peer = all(importlib.util.find_spec(name) for name in ("torch", "torchvision"))
    loaders = {"kiln": kiln_batches} | ({"PyTorch": torch_batches} if has_peer else {})
    print(f"Samples a second, and microseconds of processor time for each, in shuffled batches of {BATCH}")
    print(f"{'':32}workers" + "".join(f"{name:>12}{'time':>10}" for name in loaders))
    for label, name in ((f"JPEG 500x375, cut to {SIDE}x{SIDE}", "photos"), (".npy rows of 12 KiB", "rows.npy")):
        for workers in given.workers:
            rates = [rate_of(make(folder / name, workers), given.passes) for make in loaders.values()]
            print(f"{label:32}{workers:7}" + "".join(rates), flush=True)


def main() -> None:
    cores = min(len(os.sched_getaffinity(0)), 8)
    parser = argparse.ArgumentParser("./dev bench data", description=__doc__)
    parser.add_argument("--only", choices=["memory", "rate"])
    parser.add_argument("--workers", type=int, nargs="+", default=sorted({0, 1, cores}), help="memory takes the last")
    parser.add_argument("--cap", type=int, default=128, help="in MiB; ten times that is written to the disk")
    parser.add_argument("--pictures", type=int, default=1024, help="in a timed pass")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--peaks-of", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.peaks_of:
        return print_peaks(given.peaks_of, given.workers[-1])
    with tempfile.TemporaryDirectory() as folder:
        is_flat = given.only == "rate" or show_memory(Path(folder), given.cap, given.workers[-1])
        if given.only != "memory":
            show_rates(Path(folder), given)
    if not is_flat:
        sys.exit("the memory passed the cap")


if __name__ == "__main__":
    main()
