"""Times each public op beside PyTorch's, over awkward shapes and layouts, and prints the worst ratios first.

Both libraries read the same memory. A call's results and gradients are checked, and then it is timed twice: forward,
and forward with backward. With one CPU thread the clock is the process's CPU time, which other programs hardly move.
"""

import argparse
import ast
import functools
import inspect
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import kiln
import torch
from calls import ARRANGED, LAYOUTS, LOOSE, OPERANDS, STAND_INS, UNTIMED, UNTRACKED, Layout
from torch.utils.dlpack import from_dlpack

Work = Callable[[], object]
BAR = 1.5
TOLERANCES = {torch.float64: 1e-5, torch.float32: 2e-3, torch.bfloat16: 5e-2}


class Row(NamedTuple):
    call: str
    layout: str
    passes: str
    kiln_us: float
    torch_us: float

    @property
    def ratio(self) -> float:
        return self.kiln_us / self.torch_us


def unswept() -> set[str]:
    """The public functions and methods that no call names and that are not listed as having nothing to time."""
    members = [member for owner in (kiln, kiln.Tensor) for member in inspect.getmembers(owner, inspect.isroutine)]
    named = {name for layout in LAYOUTS.values() for call in layout.calls for name in re.findall(r"(\w+)\(", call)}
    return {name for name, _ in members if not name.startswith("_")} - named - set(" ".join(UNTIMED.values()).split())


class Operands:
    """Those of one layout, each made when a call first names it."""

    def __init__(self, layout: Layout, elements: int, device: str) -> None:
        self.layout, self.sizes, self.device = layout, layout.sizes(elements), device
        self.constants = dict(zip("RCHW", self.sizes, strict=False), device=device)
        self.shared = functools.cache(self.make)

    def make(self, name: str) -> Any:
        torch.manual_seed(list(OPERANDS).index(name))
        with torch.device(self.device):
            x = OPERANDS[name](*self.sizes)
        x = x.to(self.layout.dtype) if x.is_floating_point() else x
        x = self.layout.arrange(x) if name in ARRANGED else x
        return x.contiguous() if name == "out" and 0 in x.stride() else x

    def __getitem__(self, name: str) -> Any:
        return self.make(name) if name == "out" else self.shared(name)  # calls write to `out`


class Call:
    """An expression in one library. `convert` makes that library's tensor from PyTorch's."""

    def __init__(self, text: str, operands: Operands, library: Any, convert: Callable[[Any], Any]) -> None:
        names: dict[str, Any] = dict(operands.constants)
        self.convert, self.inputs = convert, []
        for name in sorted({node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)} - set(names)):
            if name in OPERANDS:
                names[name] = convert(operands[name])
                if name not in UNTRACKED and names[name].is_floating_point():
                    self.inputs.append(names[name].requires_grad_())
            elif library is kiln:
                names[name] = getattr(kiln, name)
            else:
                names[name] = STAND_INS.get(name) or getattr(torch.nn.functional, name, None) or getattr(torch, name)
        self.forward = eval(f"lambda: {text}", names)
        self.grad = kiln.grad if library is kiln else torch.autograd.grad
        self.upstream: list[Any] = []

    def results(self) -> list[Any]:
        results = self.forward()
        return list(results) if isinstance(results, tuple | list) else [results]

    def both_ways(self) -> list[Any]:
        results = self.results()
        tracked = [x for x in results if getattr(x, "requires_grad", False)]
        return results + list(self.grad(tracked, self.inputs, self.upstream) if tracked else ())


def as_torch(x: Any) -> Any:
    return torch.tensor(x) if isinstance(x, bool) else from_dlpack(x.detach())


def agree(ours: Any, expected: Any, tolerance: float, is_loose: bool) -> bool:
    if ours.shape != expected.shape:
        return False
    if not is_loose and not expected.is_floating_point():
        return torch.equal(ours, expected)
    ours, expected = ours.float(), expected.float()
    if is_loose:  # the mean size of an element, within what chance allows
        chance = 8 / math.sqrt(expected.numel())
        return bool((ours.abs().mean() - expected.abs().mean()).abs() <= (0.1 + chance) * expected.abs().max())
    return bool((ours - expected).norm() <= tolerance * (expected.norm() + 1e-2 * math.sqrt(expected.numel())))


def checked(text: str, operands: Operands) -> tuple[Call, Call]:
    """The call in kiln and in PyTorch. The reference is computed on contiguous copies, and for bf16 in f32."""
    dtype = operands.layout.dtype
    ours, peer = Call(text, operands, kiln, kiln.from_dlpack), Call(text, operands, torch, torch.detach)
    exact = Call(text, operands, torch, lambda x: (x.float() if x.dtype == torch.bfloat16 else x).contiguous().detach())
    tracked = [x for x in peer.results() if getattr(x, "requires_grad", False)]
    peer.upstream = exact.upstream = [torch.rand(x.shape, dtype=x.dtype, device=x.device) for x in tracked]
    ours.upstream = [kiln.from_dlpack(x) for x in peer.upstream]
    for index, (found, expected) in enumerate(zip(ours.both_ways(), exact.both_ways(), strict=True)):
        if not agree(as_torch(found), as_torch(expected), TOLERANCES[dtype], text in LOOSE):
            raise ValueError(f"number {index + 1} of its results and gradients differs from PyTorch's")
    return ours, peer


def best_us(work: Work, given: argparse.Namespace) -> float:
    """The best of 5 runs, or of fewer once they have taken 10 ms. A GPU gets 3 calls in a run, and 0.5 ms."""
    on_gpu = given.device != "cpu"
    clock = time.process_time if given.threads == 1 and not on_gpu else time.perf_counter
    calls, limit = (3, 5e-4) if on_gpu else (1, 1e-2)
    samples: list[float] = []
    while len(samples) < 5 and sum(samples) < limit:
        started = clock()
        for _ in range(calls):
            work()
        if on_gpu:
            torch.cuda.synchronize(given.device)  # it waits for kiln's streams too
        samples.append(clock() - started)
    return max(min(samples) / calls * 1e6, 0.1)


def side_by_side(ours: Work, peer: Work, given: argparse.Namespace) -> tuple[float, float]:
    """A call that seems slow is timed again, since whatever else the machine does may have held it up."""
    kiln_us, torch_us = best_us(ours, given), best_us(peer, given)
    return min(kiln_us, best_us(ours, given)) if kiln_us > max(BAR * torch_us, given.floor) else kiln_us, torch_us


def cases(given: argparse.Namespace) -> Iterator[tuple[str, str, Operands]]:
    for name in given.layouts or LAYOUTS:
        operands = Operands(LAYOUTS[name], given.elements, given.device)
        yield from ((text, name, operands) for text in LAYOUTS[name].calls if re.search(given.filter, text))


def measure(given: argparse.Namespace) -> tuple[list[Row], list[str]]:
    rows, faults, deadline = [], [], time.monotonic() + given.seconds
    for text, layout, operands in cases(given):
        if time.monotonic() > deadline:
            print(f"The time ran out in the layout {layout}.")
            break
        try:
            ours, peer = checked(text, operands)
        except (kiln.Error, RuntimeError, TypeError, ValueError) as error:
            faults.append(f"{text}, {layout}: {error}")
            continue
        rows.append(Row(text, layout, "forward", *side_by_side(ours.forward, peer.forward, given)))
        if ours.upstream:
            rows.append(Row(text, layout, "both", *side_by_side(ours.both_ways, peer.both_ways, given)))
    return rows, faults


def report(rows: list[Row], floor_us: float) -> None:
    """One line for each call that is over the bar: its worst case, and then its other layouts that are over."""
    slow: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: -row.ratio):
        if row.ratio > BAR and row.kiln_us >= floor_us:
            slow.setdefault(row.call, []).append(row)
    print(f"{'ratio':>6}{'kiln, us':>10}{'PyTorch':>9}  {'passes':9}call: layouts")
    for call, (worst, *others) in slow.items():
        layouts = {row.layout: row.ratio for row in reversed(others) if row.layout != worst.layout}
        rest = "".join(f", {name} {layouts[name]:.1f}" for name in sorted(layouts, key=lambda name: -layouts[name]))
        figures = f"{worst.ratio:6.1f}{worst.kiln_us:10.0f}{worst.torch_us:9.0f}"
        print(f"{figures}  {worst.passes:9}{call}: {worst.layout}{rest}")
    mean = math.exp(sum(math.log(row.ratio) for row in rows) / max(len(rows), 1))
    count = sum(map(len, slow.values()))
    print(f"{count} of {len(rows)} times are over {BAR} times PyTorch's and {floor_us:g} us; geometric mean {mean:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench ops", description=__doc__)
    parser.add_argument("--filter", default="", type=re.compile, metavar="REGEX", help="only the calls that match")
    parser.add_argument("--layouts", nargs="+", choices=list(LAYOUTS), metavar="NAME", help=", ".join(LAYOUTS))
    parser.add_argument("--device", default="best", help="best, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, help="CPU threads, for kiln and PyTorch alike")
    parser.add_argument("--elements", type=int, help="in an operand: 2^18 on a CPU and 2^22 on a GPU")
    parser.add_argument("--floor", type=float, default=50, metavar="US", help="list no call that is quicker: 50")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long; 15 suit a GPU")
    parser.add_argument("--json", metavar="FILE", help="write one line for each time")
    given = parser.parse_args()
    if given.device == "best":
        given.device = "cuda" if kiln.cuda_device_count() > 0 else "cpu"
    given.elements = given.elements or (2**18 if given.device == "cpu" else 2**22)
    if given.threads:
        kiln.set_num_threads(given.threads)
        torch.set_num_threads(given.threads)
    kiln.set_allow_tf32(False)
    torch.backends.cudnn.allow_tf32 = False
    rows, faults = measure(given)
    faults += [f"{name} is in no call of calls.py, and not among its UNTIMED" for name in sorted(unswept())]
    report(rows, given.floor)
    print("".join(f"FAILED: {fault}\n" for fault in faults), end="")
    if given.json:
        Path(given.json).write_text("".join(json.dumps(row._asdict()) + "\n" for row in rows))
    sys.exit(bool(faults) or (not rows and "no call was timed"))


if __name__ == "__main__":
    main()
