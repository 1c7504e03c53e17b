"""Holds the simulator's counts to those that Nsight Compute measures on a GPU, for the same calls.

Each step of each lesson is launched once. Its two programs, lesson_N and lesson_N_gpu, must have been built.
"""

import argparse
import csv
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# In the order in which `lesson_N --once` prints its counts.
METRICS = {
    "load requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "load sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "store sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "load conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    "store conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",
}
# The hardware's count of conflicts also includes the passes that were lost to other traffic, so it runs a little high.
CONFLICT_TOLERANCE = 0.05


@dataclass
class Step:
    """One step on one call, as the simulator counted it."""

    op: str
    name: str
    launches: int
    counts: list[int]


def output_of(command: list[str]) -> str:
    """Run a command, and stop with its output if it fails."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def simulate(program: Path) -> list[Step]:
    """Give the simulator's counts for each step that it can run."""
    rows = [line.split("\t") for line in output_of([str(program), "--once"]).splitlines()]
    return [Step(op, name, int(launches), [int(count) for count in counts]) for op, name, launches, *counts in rows]


def profile(ncu: str, program: Path, steps: list[Step]) -> list[list[int]]:
    """Give the metrics of each launch that these steps make, in order."""
    options = ["--csv", "--print-units", "base", "--clock-control", "none", "--metrics", ",".join(METRICS.values())]
    text = output_of([ncu, *options, str(program), "--once", *(step.name for step in steps)])
    launches: dict[str, dict[str, int]] = {}
    for row in csv.DictReader(line for line in text.splitlines() if line.startswith('"')):
        if not re.match(r"(void )?kiln::", row["Kernel Name"]):
            launches.setdefault(row["ID"], {})[row["Metric Name"]] = round(float(row["Metric Value"].replace(",", "")))
    if len(launches) != sum(step.launches for step in steps):
        sys.exit(f"{program.name} made {len(launches)} launches, which is not what the simulator made:\n{text}")
    return [[launch[metric] for metric in METRICS.values()] for launch in launches.values()]


def compare(step: Step, measured: list[int]) -> bool:
    """Print each count as simulated/measured, and tell whether they agree."""
    conflicts, measured_conflicts = sum(step.counts[4:]), sum(measured[4:])
    allowed = CONFLICT_TOLERANCE * max(conflicts, step.counts[0] + step.counts[2])
    agrees = step.counts[:4] == measured[:4] and abs(conflicts - measured_conflicts) <= allowed
    pairs = " ".join(f"{simulated}/{real}" for simulated, real in zip(step.counts, measured, strict=True))
    print(f"{'agrees ' if agrees else 'DIFFERS'}  {step.op}, {step.name}: {pairs}")
    return agrees


def main() -> int:
    """Compare the lessons that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the folder of the programs, such as build/default/bin")
    parser.add_argument("lessons", nargs="+", help='their numbers, or "banks" for tests/lessons/banks/')
    parser.add_argument("--ncu", default="ncu", help="Nsight Compute's program")
    args = parser.parse_args()

    print("simulated/measured:", ", ".join(METRICS))
    verdicts = []
    for lesson in args.lessons:
        steps = simulate(args.bin.resolve() / f"lesson_{lesson}")
        launches = profile(args.ncu, args.bin.resolve() / f"lesson_{lesson}_gpu", steps)
        for step in steps:
            own, launches = launches[: step.launches], launches[step.launches :]
            verdicts.append(compare(step, [sum(column) for column in zip(*own, strict=True)]))
    print(f"{sum(verdicts)} of {len(verdicts)} steps agree")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
