"""Times a whole AdamW step of each model of the zoo, in kiln and in PyTorch, from the same weights and batch.

Each model and library gets a process. They compile side by side, and then take turns on the device. PyTorch's time is
the better of its eager step and torch.compile's, each as one CUDA graph; on a CPU, its eager step. Such a graph skips
the host code, as kiln's `fixed` does. The losses are the first in eval mode, on which the libraries must agree, and the
one after 20 steps, which dropout's noise moves.
"""

import argparse
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, TypeAlias

HERE = Path(__file__).resolve().parent
Rows: TypeAlias = dict[tuple[str, str], dict[str, Any]]  # by model and library
SAMPLES = 7


def chosen_names(given: argparse.Namespace) -> list[str]:
    if not Path(given.models).is_file():
        sys.exit(f"there is no file {given.models}")
    os.environ["ZOO_LIBRARY"] = "kiln"
    known = list(runpy.run_path(given.models).get("MODELS", {}))
    if not known:
        sys.exit(f"{given.models} must define MODELS, a dict from names to classes")
    if unknown := [name for name in given.names if name not in known]:
        sys.exit(f"there is no model {unknown[0]}, only {', '.join(known)}")
    return list(dict.fromkeys(given.names)) or known


def is_ready(worker: "subprocess.Popen[str]", after: str = "") -> bool:
    """Waits for the worker, after an order if there is one. False if it has failed."""
    if after:
        print(after, file=worker.stdin, flush=True)
    return "ready\n" in (worker.stdout or ())


def measure(given: argparse.Namespace, names: list[str], libraries: list[str]) -> Rows:
    """A worker that fails has said why on stderr, and gets no row."""
    with tempfile.NamedTemporaryFile() as lock:
        workers = {
            (name, library): subprocess.Popen(
                [sys.executable, "-B", HERE / "worker.py", json.dumps(vars(given) | {"name": name, "lock": lock.name})],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | {"ZOO_LIBRARY": library, "TORCHINDUCTOR_COMPILE_THREADS": "2"},
            )
            for name in names
            for library in libraries
        }
        ready = [key for key, worker in workers.items() if is_ready(worker)]
    for name in names:  # the libraries alternate, so that a change in the machine's load or heat reaches both
        for key in [key for key in ready if key[0] == name] * SAMPLES:
            if key in ready and not is_ready(workers[key], after="time"):
                ready.remove(key)
    printed = {key: workers[key].communicate("end\n")[0] for key in ready}
    return {key: json.loads(text.splitlines()[-1]) for key, text in printed.items() if workers[key].returncode == 0}


def fault_of(ours: dict[str, Any], peer: dict[str, Any]) -> str:
    """Why the two times cannot be compared; empty if they can."""
    if ours["device"] != peer["device"]:
        return f"kiln ran on {ours['device']} but PyTorch on {peer['device']}"
    if not math.isclose(ours["loss"], peer["loss"], rel_tol=0.02, abs_tol=1e-4):
        return "the first losses differ"
    return "" if math.isfinite(ours["later"]) else "kiln's loss is not finite"


def report(rows: Rows, names: list[str], libraries: list[str]) -> bool:
    """Prints the table, and tells whether every model ran and agreed."""
    print(f"{'':12}{'kiln, us':>20}{'PyTorch':>11}{'speed-up':>18}  first and later loss")
    print(f"{'model':12}{'fixed':>10}{'default':>10}{'us':>11}{'fixed':>9}{'default':>9}  kiln; PyTorch")
    ratios: dict[str, dict[str, float]] = {"fixed": {}, "default": {}}
    is_sound = True
    for name in names:
        found = [rows[name, library] for library in libraries if (name, library) in rows]
        if len(found) < len(libraries):
            fault, line = "it failed in " + " and ".join(each for each in libraries if (name, each) not in rows), ""
        else:
            ours, *peers = found
            fault = fault_of(ours, peers[0]) if peers else ""
            line = "".join(f"{ours['modes'][mode]:10.1f}" for mode in ratios)
            line += "".join(f"{peer['us']:11.1f}" for peer in peers)
            for mode in ratios if peers and not fault else ():
                ratios[mode][name] = peers[0]["us"] / ours["modes"][mode]
                line += f"{ratios[mode][name]:8.2f}x"
        losses = "; ".join(f"{row['loss']:.4f}, {row['later']:.4f}" for row in found)
        print(f"{name:12}{line:49}  {losses}{'  FAILED: ' * bool(fault)}{fault}")
        is_sound &= not fault
    for mode, each in ratios.items():
        if each:
            mean, worst = statistics.geometric_mean(each.values()), min(each, key=each.__getitem__)
            print(f"{mode}: geometric mean of {len(each)} {mean:.2f}x, worst {each[worst]:.2f}x ({worst})")
    return is_sound


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench zoo", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these models")
    parser.add_argument("--models", default=str(HERE / "models.py"), metavar="FILE", help="another file like models.py")
    parser.add_argument("--device", default="best", help="best, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, help="CPU threads, for kiln and PyTorch alike")
    parser.add_argument("--no-peer", action="store_true", help="do not run PyTorch")
    parser.add_argument("--json", metavar="FILE", help="write one line for each model and library")
    parser.add_argument("--explain", metavar="FOLDER", help="write each of kiln's plans, with the time of each call")
    given = parser.parse_args()
    names, libraries = chosen_names(given), ["kiln"] if given.no_peer else ["kiln", "torch"]
    if given.explain:
        Path(given.explain).mkdir(parents=True, exist_ok=True)
    rows = measure(given, names, libraries)
    is_sound = report(rows, names, libraries)
    if given.json:
        Path(given.json).write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
    sys.exit(not is_sound)


if __name__ == "__main__":
    main()
