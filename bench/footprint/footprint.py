"""`./dev bench footprint`: what kiln costs besides its kernels, beside LibTorch, from small C++ programs."""

import argparse
import importlib.util
import json
import math
import os
import random
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
IMAGES, BATCH = 60000, 128
MOST_GROWTH = 15  # at ten times the size, which no longer fits the same caches


@dataclass
class Run:
    printed: dict[str, float]  # from lines of a name and a number
    wall_s: float
    cpu_s: float
    peak_mb: float


def run(*command: str | Path) -> Run:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = list(process.stdout or [])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    wall_s = time.perf_counter() - start
    if process.returncode != 0:
        sys.exit(f"error: {command[0]} ended with status {process.returncode}")
    printed = {name: float(value) for name, value in map(str.split, lines)}
    return Run(printed, wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


@dataclass
class Side:
    """kiln or LibTorch: how a user's program is built against it."""

    name: str
    compiler: str
    sources: Path
    includes: list[Path]
    libraries: list[Path]
    folder: Path

    def build(self, program: str) -> float:
        """Gives the compiler's time. A program is built again only if its sources, its flags or a library changed."""
        source, note = self.sources / f"{program}.cpp", self.folder / f"{program}.json"
        command = [self.compiler, "-O2", "-std=c++20", str(source), "-o", str(self.folder / program)]
        command += [f"-I{path}" for path in self.includes] + [str(path) for path in self.libraries]
        # conda's LibTorch needs a newer libstdc++ than the compiler's, and finds it beside itself when it runs.
        command += [f"-Wl,-rpath,{self.libraries[0].parent}", "-Wl,--allow-shlib-undefined"]
        key = [command, [path.stat().st_mtime for path in (source, HERE / "overhead.h", *self.libraries)]]
        known = json.loads(note.read_text()) if note.exists() and (self.folder / program).exists() else {}
        if known.get("key") != key:
            print(f"compiling {program}.cpp for {self.name}", file=sys.stderr)
            self.folder.mkdir(parents=True, exist_ok=True)
            known = {"key": key, "seconds": run(*command).cpu_s}
            note.write_text(json.dumps(known))
        return float(known["seconds"])

    def run(self, program: str, *arguments: str | Path) -> Run:
        self.build(program)
        return run(self.folder / program, *arguments)


def find_libtorch(compiler: str, folder: Path) -> Side | None:
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        print(f"no peer: PyTorch is not installed for {sys.executable}", file=sys.stderr)
        return None
    root = Path(package.origin).parent
    if not (root / "include/torch").exists():  # conda's package keeps LibTorch at the top of its environment
        root = Path(sys.prefix)
    includes = [root / "include", root / "include/torch/csrc/api/include"]
    libraries = [root / "lib/libtorch_cpu.so", root / "lib/libc10.so"]
    return Side("LibTorch", compiler, ROOT / "bench/peer/libtorch", includes, libraries, folder)


@dataclass
class Row:
    case: str
    kiln: float
    peer: float | None = None
    bar: str = ""
    bar_met: bool | None = None

    def needs_ratio(self, least: float) -> "Row":
        self.bar, self.bar_met = f"{least:.3g}x", None if self.peer is None else self.peer >= least * self.kiln
        return self

    def needs_at_most(self, most: float) -> "Row":
        self.bar, self.bar_met = f"at most {most:g}", self.kiln <= most
        return self

    def __str__(self) -> str:
        peer, ratio = ("-", "-") if self.peer is None else (f"{self.peer:.4g}", f"{self.peer / self.kiln:.2f}x")
        verdict = "" if not self.bar else {None: "? ", True: "ok ", False: "MISS "}[self.bar_met]
        return f"{self.case:<50}{self.kiln:>9.4g}{peer:>10}{ratio:>9}  {verdict}{self.bar}".rstrip()


class Suite:
    def __init__(self, sides: list[Side], steps: int, has_cuda: bool) -> None:
        self.sides, self.steps, self.has_cuda = sides, steps, has_cuda

    def row(self, case: str, measure: Callable[[Side], float]) -> Row:
        kiln, *peer = map(measure, self.sides)
        return Row(case, kiln, peer[0] if peer else None)

    def overhead(self) -> list[Row]:
        # The sides take turns, so that a noisy spell does not fall on one alone.
        rounds = [{side.name: side.run("overhead", "time").printed for side in self.sides} for _ in range(3)]

        def least(case: str, name: str) -> Row:
            return self.row(case, lambda side: min(times[side.name][name] for times in rounds))

        return [
            least("one-element add, us", "add").needs_ratio(4),
            least("one-element add with the tape, us", "tracked_add").needs_ratio(4),
            least("1000 multiplications, forward and backward, us", "chain").needs_ratio(5),
        ]

    def compile(self) -> list[Row]:
        return [self.row("compiling a training program at -O2, s", lambda side: side.build("train")).needs_at_most(4)]

    def start(self) -> list[Row]:
        start = self.row("start-up, ms", lambda side: min(side.run("overhead").wall_s for _ in range(9)) * 1e3)
        size = self.row("library size, MB", lambda side: sum(path.stat().st_size for path in side.libraries) / 1e6)
        return [start, size] if self.has_cuda else [start.needs_at_most(20), size.needs_at_most(15)]

    def memory(self) -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            images, labels = Path(folder, "images-idx3-ubyte"), Path(folder, "labels-idx1-ubyte")
            with images.open("wb") as file:  # in pieces, since a child's peak starts from this process's
                file.write(struct.pack(">4i", 0x803, IMAGES, 28, 28))
                file.writelines(random.randbytes(28 * 28) for _ in range(IMAGES))
            labels.write_bytes(struct.pack(">2i", 0x801, IMAGES) + bytes(random.choices(range(10), k=IMAGES)))

            def peak_mb(side: Side) -> float:
                training = side.run("train", images, labels, str(self.steps))
                if not abs(training.printed["loss"] - math.log(10)) < 1:  # random labels cannot be learned
                    sys.exit(f"error: {side.name} ended with a loss of {training.printed['loss']}")
                return training.peak_mb

            return [self.row(f"peak resident memory, {self.steps} steps of the cnn, MB", peak_mb).needs_ratio(1 / 0.6)]

    def growth(self) -> list[Row]:
        figures = self.sides[0].run("growth").printed
        rows = []
        for name in ("mlp", "cnn", "tape"):
            for unit, suffix, scale in (("ms", "", 1e-3), ("MiB", "_mib", 1)):
                once, tenfold = (figures[f"{name}_{times}{suffix}"] * scale for times in (1, 10))
                case = f"tenfold {name}: from {once:.4g} to {tenfold:.4g} {unit}"
                rows.append(Row(case, tenfold / once).needs_at_most(11 if suffix else MOST_GROWTH))
        return rows

    def files(self) -> list[Row]:
        rows = []
        for writer, size, ways in (
            ("save_checkpoint", 100, ("io::load", "Checkpoint::load")),
            ("save_table", 100_000, ("io::load_table", "io::load_tensor")),
        ):
            runs: dict[str, list[Run]] = {way: [] for way in ways}
            for times in (1, 10):
                with tempfile.TemporaryDirectory() as folder:
                    arguments = (str(size * times), Path(folder, "file"))
                    self.sides[0].run("files", writer, *arguments)
                    for way in ways:
                        runs[way].append(self.sides[0].run("files", way, *arguments))
            for way, (once, tenfold) in runs.items():
                case = f"tenfold {way}: from {once.cpu_s:.2f} to {tenfold.cpu_s:.2f} s"
                rows.append(Row(case, tenfold.cpu_s / once.cpu_s).needs_at_most(MOST_GROWTH))
                case = f"tenfold {way}: from {once.peak_mb:.0f} to {tenfold.peak_mb:.0f} MB"
                rows.append(Row(case, tenfold.peak_mb / once.peak_mb).needs_at_most(11))
        return rows


def main() -> None:
    parts = ["overhead", "compile", "start", "memory", "growth", "files"]
    epoch = math.ceil(IMAGES / BATCH)
    parser = argparse.ArgumentParser(prog="./dev bench footprint", description=__doc__)
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to measure")
    parser.add_argument("--steps", type=int, default=epoch, help=f"of the cnn, for its memory; an epoch has {epoch}")
    parser.add_argument("--threads", type=int, help="for both sides; by default, one for each core")
    parser.add_argument("--no-peer", action="store_true", help="do not build or run LibTorch's programs")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write one line for each case")
    settings = parser.parse_args()
    if not 1 <= settings.steps <= epoch:
        parser.error(f"--steps must be from 1 to {epoch}, but is {settings.steps}")
    if settings.threads is not None:
        if settings.threads < 1:
            parser.error(f"--threads must be positive, but is {settings.threads}")
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(settings.threads)

    folder = settings.build.resolve() / "bench/footprint"
    build = json.loads((folder / "build.json").read_text())
    includes = [ROOT / "include", *sorted(ROOT.glob("*/include"))]
    library = settings.build.resolve() / "lib/libkiln.so"
    sides = [Side("kiln", build["compiler"], HERE, includes, [library], folder / "kiln")]
    if not settings.no_peer and (peer := find_libtorch(build["compiler"], folder / "libtorch")):
        sides.append(peer)
    suite = Suite(sides, settings.steps, build["cuda"] == "on")
    rows: list[Row] = [row for part in settings.only for row in getattr(suite, part)()]
    print(f"{'case':<50}{'kiln':>9}{'LibTorch':>10}{'ratio':>9}  bar", *rows, sep="\n")
    if settings.json:
        settings.json.write_text("".join(json.dumps(asdict(row)) + "\n" for row in rows))


if __name__ == "__main__":
    main()
