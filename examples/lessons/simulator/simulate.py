"""Builds a whole CUDA program for the simulator, and runs it. It needs a C++20 compiler, and nothing of CUDA's.

CXX names the compiler, and CXXFLAGS may add flags such as -I and -D.
"""

import argparse
import fcntl
import hashlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from translate import TranslationError, translate

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
COMPILER = [*shlex.split(os.environ.get("CXX") or "c++"), "-std=gnu++20"]


def run_compiler(*arguments: str | Path) -> None:
    """Run the compiler, which prints its own errors."""
    subprocess.run([*COMPILER, *arguments], check=True)


def build_simulator(folder: Path, version: str) -> Path:
    """Give the simulator's object file, which is built once for each state of its sources and each compiler."""
    half = ROOT / "core/include/kiln/half.h"
    files = [*sorted(file for file in HERE.rglob("*") if file.suffix in (".h", ".cpp")), half]
    state = hashlib.sha256(b"".join([version.encode(), *(file.read_bytes() for file in files)])).hexdigest()
    result = folder / f"{state[:16]}.o"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            print("Building the simulator, which is done once.", file=sys.stderr, flush=True)
            joined, partial = folder / "simulator.cpp", folder / "partial.o"
            joined.write_text("".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp"))
            includes = [f"-I{HERE.parent}", f"-I{half.parents[1]}"]
            run_compiler("-O1", "-U_FORTIFY_SOURCE", *includes, "-c", joined, "-o", partial)
            partial.rename(result)
    return result


def build_program(source: Path, folder: Path, scratch: Path) -> Path:
    """Preprocess, translate, compile and link. ../lessons.cmake explains the flags that announce each access."""
    version = subprocess.run([*COMPILER, "--version"], capture_output=True, text=True, check=True).stdout
    own_flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    text, code, program = scratch / "program.ii", scratch / "program.o", scratch / "program"

    includes = [f"-I{HERE / 'include'}", f"-I{HERE.parent}", "-include", "cuda_runtime.h"]
    run_compiler(*includes, *own_flags, "-O0", "-DSIMULATOR_PROGRAM", "-E", "-xc++", source.absolute(), "-o", text)
    text.write_bytes(translate(text.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape"))

    # With a section each, no variable of the host's is aligned as a shared one is, and so taken for one.
    flags = ["-O0", "-g1", "-gdwarf-4", "-fsanitize=thread", "-fdata-sections", "-Wno-attributes"]
    if "clang" in version:
        flags += ["-mllvm", "-tsan-instrument-read-before-write", "-mllvm", "-tsan-instrument-func-entry-exit=0"]
    else:
        flags += ["--param=tsan-instrument-func-entry-exit=0"]
    run_compiler(*flags, "-c", text, "-o", code)
    run_compiler(code, build_simulator(folder, version), "-Wl,--wrap=memcpy", "-o", program)
    return program


def main() -> int:
    """Give the program's exit status, or 1 if it could not be built or the simulator stopped it."""
    parser = argparse.ArgumentParser(prog="./dev simulate", description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build/simulator", help="where the simulator is kept")
    parser.add_argument("source", type=Path, help="a .cu file that has a main")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="for the program")
    args = parser.parse_args()
    if not args.source.is_file():
        sys.exit(f'there is no file "{args.source}"')

    with tempfile.TemporaryDirectory() as scratch:
        try:
            program = build_program(args.source, args.build, Path(scratch))
        except (TranslationError, OSError) as error:
            sys.exit(str(error))
        except subprocess.CalledProcessError:
            sys.exit(f"{args.source} could not be built. {HERE / 'README.md'} says what the simulator has of CUDA.")
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the program
        status = subprocess.run([program, *args.arguments], check=False).returncode
    if status < 0:
        print(f"{args.source} was ended by a signal: {signal.strsignal(-status)}", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
