"""Checks and times LSTM and GRU layers on a GPU beside cuDNN's, over a sweep of sizes, and names the worst case.

A time is that of the forward and the backward pass, with the gradients of the input and of every parameter, as one CUDA
graph: kiln's is a fixed compiled step, and cuDNN's is captured from PyTorch's layer. Both may round f32 to TF32, but
for the dtype "f32".
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

# PyTorch comes first, since its layers refuse an older cuDNN than its own, which kiln may load.
import torch  # isort: skip
import kiln
from torch.utils.dlpack import from_dlpack

sys.path.append(str(Path(__file__).resolve().parents[1] / "peer"))
from timing import Work, capture

TOLERANCES = {"tf32": 5e-3, "f32": 1e-4, "f16": 1e-2}


class Layer(NamedTuple):
    kind: str
    hidden: int
    steps: int
    batch: int
    dtype: str = "tf32"
    layers: int = 1
    directions: int = 1

    def __str__(self) -> str:
        stack = f" {self.layers}x{self.directions}" * (self.layers * self.directions > 1)
        return f"{self.kind} {self.hidden} units {self.steps} steps {self.batch} rows {self.dtype}{stack}"


SWEEP = [
    Layer("GRU", 128, 96, 32),
    Layer("LSTM", 256, 64, 64),
    Layer("LSTM", 32, 200, 16),
    Layer("GRU", 50, 100, 1),
    Layer("LSTM", 64, 50, 256),
    Layer("GRU", 64, 16, 4096),
    Layer("LSTM", 100, 80, 50, layers=2, directions=2),
    Layer("LSTM", 128, 4, 128),
    Layer("GRU", 199, 60, 37),
    Layer("GRU", 256, 32, 512),
    Layer("LSTM", 256, 32, 2048),
    Layer("LSTM", 300, 40, 128, directions=2),
    Layer("LSTM", 512, 64, 32),
    Layer("GRU", 512, 32, 256),
    Layer("LSTM", 650, 35, 20, layers=2),
    Layer("LSTM", 1024, 32, 64),
    Layer("GRU", 128, 96, 32, "f16"),
    Layer("LSTM", 256, 64, 256, "f16"),
    Layer("LSTM", 512, 64, 64, "f16"),
    Layer("GRU", 768, 32, 32, "f16"),
    Layer("GRU", 128, 96, 32, "f32"),
    Layer("LSTM", 256, 64, 64, "f32"),
]


def training_pass(module: Any, x: Any, upstream: Any) -> Work:
    def run() -> None:
        module.zero_grad()
        x.grad = None
        module(x)[0].backward(upstream)

    return run


def allow_tf32(layer: Layer) -> None:
    kiln.set_allow_tf32(layer.dtype == "tf32")
    torch.backends.cudnn.allow_tf32 = layer.dtype == "tf32"


def prepare(layer: Layer) -> tuple[Work, Work]:
    """kiln's graph and cuDNN's, whose gradients have been found to agree."""
    allow_tf32(layer)
    dtype = "float16" if layer.dtype == "f16" else "float32"
    options = {"num_layers": layer.layers, "bidirectional": layer.directions == 2, "device": "cuda"}
    ours, theirs = (
        getattr(library.nn, layer.kind)(layer.hidden, layer.hidden, dtype=getattr(library, dtype), **options)
        for library in (kiln, torch)
    )
    ours.load_state_dict({name: kiln.from_dlpack(x) for name, x in theirs.state_dict().items()})
    x, upstream = (
        torch.randn(layer.steps, layer.batch, count * layer.hidden, dtype=getattr(torch, dtype), device="cuda")
        for count in (1, layer.directions)
    )
    our_x, our_upstream = (kiln.from_dlpack(each).clone() for each in (x, upstream))
    step = kiln.compile(training_pass(ours, our_x.requires_grad_(), our_upstream), fixed=True)
    peer_pass = training_pass(theirs, x.requires_grad_(), upstream)
    graph = capture(peer_pass, warm_up=peer_pass)

    def replay(_alive: Work = peer_pass) -> None:
        graph.replay()

    step()
    replay()
    leaves: list[Any] = [x, *theirs.parameters()]
    for found, wanted in zip([our_x, *ours.parameters()], leaves, strict=True):
        error = (from_dlpack(found.grad).float() - wanted.grad).norm() / wanted.grad.float().norm()
        if not error < TOLERANCES[layer.dtype]:
            sys.exit(f"{layer}: a gradient of {tuple(wanted.shape)} differs from cuDNN's by {error:.2g}")
    return step, replay


def microseconds(work: Work, synchronize: Callable[[], object]) -> float:
    """The median of 5 runs of 10 calls, after one that warms up."""
    samples = []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(10):
            work()
        synchronize()
        samples.append((time.perf_counter() - start) / 10)
    return 1e6 * statistics.median(samples[1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench recurrent", description=__doc__)
    parser.add_argument("--filter", default="", help="only the layers whose names have this text")
    text = parser.parse_args().filter
    layers = [layer for layer in SWEEP if text in str(layer)]
    if not layers:
        sys.exit(f'no layer\'s name has "{text}"')
    if kiln.cuda_device_count() == 0 or not torch.cuda.is_available():
        sys.exit("this needs a GPU, and builds of kiln and PyTorch that can use it")
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]  # the default cannot be captured
    print(f"{'layer, and layers x directions':48}{'kiln, us':>10}{'cuDNN, us':>11}{'speed-up':>10}")
    ratios = {}
    for layer in layers:
        step, replay = prepare(layer)
        ours, theirs = microseconds(step, kiln.synchronize), microseconds(replay, torch.cuda.synchronize)
        ratios[layer] = theirs / ours
        print(f"{layer!s:48}{ours:10.1f}{theirs:11.1f}{ratios[layer]:9.2f}x", flush=True)
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"geometric mean of {len(ratios)} {mean:.2f}x, worst {ratios[worst]:.2f}x ({worst})")


if __name__ == "__main__":
    main()
