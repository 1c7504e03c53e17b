"""Times one model in one library, for run.py. It prints "ready" whenever it waits for an order.

On the line "time" it takes one sample of each mode. On any other it prints its figures, and ends.
"""

import contextlib
import fcntl
import json
import runpy
import statistics
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from library import NAME, torch

Row: TypeAlias = dict[str, Any]
Modes: TypeAlias = dict[str, tuple["Training", Callable[[], object]]]
CHECKED_STEPS = 20


@contextlib.contextmanager
def device_turn(path: str) -> Iterator[None]:
    with open(path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def first_weights(name: str, shape: tuple[int, ...]) -> Any:
    """Matrices and filters by their fan-in, biases zero, and other vectors one."""
    if len(shape) < 2:
        return np.full(shape, "bias" not in name, np.float32)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))


class Training:
    """A model with its batch and its optimizer, on the device. Images and filters lie channels-last."""

    def __init__(self, kind: Callable[[], Any], device: str, **optimizer_options: bool) -> None:
        self.device, self.on_gpu = device, device != "cpu"
        self.model = self.forward = kind()
        with torch.no_grad():
            for name, weight in self.model.named_parameters():
                weight.copy_(torch.tensor(first_weights(name, tuple(weight.shape))))
        self.model.to(device)
        batch = [torch.tensor(array).to(device) for array in self.model.batch(np.random.default_rng(1))]
        if NAME == "kiln":
            self.model.to_channels_last()
            self.batch = [torch.to_channels_last(x) if x.dim() == 4 else x for x in batch]
        else:
            self.model.to(memory_format=torch.channels_last)
            self.batch = [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in batch]
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-3, **optimizer_options)

    def loss(self) -> Any:
        bf16 = self.on_gpu and getattr(self.model, "bf16", False)
        with torch.autocast("cuda" if self.on_gpu else "cpu", torch.bfloat16, enabled=bf16):
            return self.forward(*self.batch)

    def first_loss(self) -> float:
        self.model.eval()
        loss = float(self.loss().item())
        self.model.train()
        return loss

    def step(self) -> Any:
        self.optimizer.zero_grad()
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def synchronize(self) -> None:
        if self.on_gpu:
            (torch if NAME == "kiln" else torch.cuda).synchronize()

    def step_us(self, run: Callable[[], object]) -> float:
        """Times runs of 30 steps, or on a CPU of one. It repeats short ones to warm up, and the last counts."""
        steps, least_seconds = (30, 0.01) if self.on_gpu else (1, 0.1)
        self.synchronize()
        first = ended = time.perf_counter()
        while True:
            started = ended
            for _ in range(steps):
                run()
            self.synchronize()
            ended = time.perf_counter()
            if ended - first >= least_seconds:
                return (ended - started) / steps * 1e6


def prepare_kiln(kind: Callable[[], Any], device: str, lock: str) -> tuple[Row, Modes]:
    with device_turn(lock):
        training = Training(kind, device)
        row: Row = {"loss": training.first_loss()}
        fixed, default = torch.compile(training.step, fixed=True), torch.compile(training.step)
        started = time.perf_counter()
        fixed().item()
        row["first_call_s"] = round(time.perf_counter() - started, 2)
        row["later"] = [fixed() for _ in range(CHECKED_STEPS - 1)][-1].item()
        row["calls"] = fixed.stats().calls
        default().item()
    return row, {"default": (training, default), "fixed": (training, fixed)}


def prepare_torch(kind: Callable[[], Any], device: str, lock: str) -> tuple[Row, Modes]:
    sys.path.append(str(Path(__file__).resolve().parents[1] / "peer"))
    from timing import capture

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    if device != "cpu":
        torch.cuda.set_device(torch.device(device).index or 0)
        torch.cuda.set_stream(torch.cuda.Stream())  # the default cannot be captured
    options = {"fused": True, "capturable": device != "cpu"}
    with device_turn(lock):  # cuDNN's search has the device to itself
        eager = Training(kind, device, **options)
        row = {"loss": eager.first_loss(), "later": [eager.step() for _ in range(CHECKED_STEPS)][-1].item()}
        if not eager.on_gpu:
            return row, {"eager": (eager, eager.step)}
        modes: Modes = {"graph": (eager, capture(eager.step, warm_up=eager.step).replay)}
    if getattr(kind, "compiles_in_torch", True):
        compiled = Training(kind, device, **options)
        compiled.forward = torch.compile(compiled.model)
        modes["compiled"] = (compiled, capture(compiled.step, warm_up=compiled.step).replay)
    return row, modes


def main(request: dict[str, Any]) -> None:
    device = request["device"]
    if device == "best":
        device = "cuda" if (torch.cuda_device_count if NAME == "kiln" else torch.cuda.device_count)() > 0 else "cpu"
    if request["threads"]:
        torch.set_num_threads(request["threads"])
    prepare = prepare_kiln if NAME == "kiln" else prepare_torch
    row, modes = prepare(runpy.run_path(request["models"])["MODELS"][request["name"]], device, request["lock"])
    samples: dict[str, list[float]] = {mode: [] for mode in modes}
    print("ready", flush=True)
    while (order := sys.stdin.readline()) == "time\n":
        if device == "cpu":
            time.sleep(0.25)  # the other library's threads spin for up to 0.2 s after its turn
        for mode, (training, run) in modes.items():
            samples[mode].append(training.step_us(run))
        print("ready", flush=True)
    if not order:
        return
    times = {mode: round(statistics.median(each), 1) for mode, each in samples.items()}
    row |= {"device": device, "us": times.get("fixed", min(times.values())), "modes": times}
    if NAME == "kiln" and request["explain"]:
        fixed: Any = modes["fixed"][1]
        Path(request["explain"], f"{request['name']}.txt").write_text(fixed.explain(measure=True))
    print(json.dumps({"case": request["name"], "library": NAME} | row), flush=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
