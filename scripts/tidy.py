"""Part of ./dev lint: runs clang-tidy on C++ files, most of whose time it would otherwise spend reading headers.

Files that have the same flags and the same large headers share one precompiled header. It holds only what each of them
includes anyway, so unlike the build's, it cannot hide a missing include.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

LIBRARY_HEADERS = ["gtest/gtest.h", "pybind11/pybind11.h", "nlohmann/json.hpp", "CLI/CLI.hpp"]
# A file takes the first of these that it includes.
KILN_HEADERS = ["kiln/kiln.h", "kiln/detail/kernel_tools.h", "kiln/kernel/op.h", "kiln/tensor.h"]
SMALLEST_GROUP = 5  # with fewer files, precompiling takes longer than it saves


@dataclass
class Command:
    directory: str
    file: str
    arguments: list[str]  # the compiler and its flags, without the files


def sources_of(file: str) -> list[str]:
    """The C++ files that a file of the build stands for: itself, or those that a unity build joins in it."""
    if Path(file).parent.name == "Unity":
        return re.findall(r'#include "(.*)"', Path(file).read_text())
    return [file] if file.endswith(".cpp") else []


def read_commands(build: Path) -> dict[str, Command]:
    """The build's C++ commands by file, less its precompiled headers, which are another compiler's."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        arguments = words[: words.index("-o")]
        if "-Winvalid-pch" in arguments:
            arguments = arguments[: arguments.index("-Winvalid-pch")]
        for file in sources_of(entry["file"]):
            commands[os.path.realpath(file)] = Command(entry["directory"], file, list(arguments))
    return commands


def write_database(commands: list[Command], folder: Path) -> Path:
    database = folder / "compile_commands.json"
    entries = [{"directory": c.directory, "file": c.file, "arguments": [*c.arguments, "-c", c.file]} for c in commands]
    database.write_text(json.dumps(entries))
    return database


def find_large_headers(database: Path, clang: str, jobs: int) -> dict[str, tuple[str, ...]]:
    """The headers worth precompiling, for each file. One that cannot be read is clang-tidy's to report."""
    scan = [f"clang-scan-deps-{clang}", f"--compilation-database={database}", "--format=experimental-full"]
    scan += ["-j", str(jobs)]
    found = {}
    for unit in json.loads(subprocess.run(scan, stdout=subprocess.PIPE, check=False).stdout)["translation-units"]:
        for command in unit["commands"]:
            libraries, own = (
                [(name, path) for name in names for path in command["file-deps"] if path.endswith("/" + name)]
                for names in (LIBRARY_HEADERS, KILN_HEADERS)
            )
            # A library's header counts as a system header, and so goes unchecked, only if the include path finds it.
            headers = [name for name, _ in libraries] + [os.path.realpath(path) for _, path in own[:1]]
            found[os.path.realpath(command["input-file"])] = tuple(headers)
    return found


def language_flags(command: Command) -> tuple[str, ...]:
    """Those that must be the same for a precompiled header and its users: all but warnings and include folders."""
    return tuple(word for word in command.arguments if re.match("-[DUOfm]|-std|-pthread", word))


def run(arguments: list[str], directory: str = ".") -> bool:
    """Prints the output in one piece, so that those of two files do not mix."""
    done = subprocess.run(arguments, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    sys.stdout.buffer.write(done.stdout)
    sys.stdout.flush()
    return done.returncode == 0


def precompile(headers: tuple[str, ...], like: Command, output: Path, clang: str) -> bool:
    source = output.with_suffix(".h")
    source.write_text("".join(f'#include "{header}"\n' for header in headers))
    flags = [*like.arguments[1:], "-fpch-instantiate-templates", "-xc++-header"]
    return run([f"clang++-{clang}", *flags, str(source), "-o", str(output)], like.directory)


def lint(files: list[str], build: Path, scratch: Path, clang: str, jobs: int) -> bool:
    commands = read_commands(build)
    compiler = next(iter(commands.values())).arguments[0]
    compiler_headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()
    for command in commands.values():
        # Warnings are the build's to give. The compiler's own headers come last, for omp.h.
        command.arguments += ["-w", f"-idirafter{compiler_headers}"]
    database = write_database([commands[file] for file in files if file in commands], scratch)
    groups = defaultdict(list)
    for file, headers in find_large_headers(database, clang, jobs).items():
        groups[headers, language_flags(commands[file])].append(file)
    write_database(list(commands.values()), scratch)  # clang-tidy guesses flags from it for files outside the build

    extra_flags: dict[str, list[str]] = defaultdict(list)
    with ThreadPoolExecutor(jobs) as pool:
        precompiled = []
        for number, ((headers, _), members) in enumerate(groups.items()):
            if headers and len(members) >= SMALLEST_GROUP:
                first, *others = sorted(members)  # the first reads the text, for the checks of macros and includes
                output = scratch / f"{number}.pch"
                precompiled.append(pool.submit(precompile, headers, commands[first], output, clang))
                extra_flags.update({file: ["--extra-arg=-include-pch", f"--extra-arg={output}"] for file in others})
        if not all(job.result() for job in precompiled):
            return False
        tidy = [f"clang-tidy-{clang}", "--quiet", f"-p={scratch}"]
        return all(list(pool.map(run, ([*tidy, *extra_flags[file], file] for file in files))))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang", required=True, help="the major version of clang's tools")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("build", type=Path, help="the folder that holds compile_commands.json")
    parser.add_argument("files", nargs="+", type=os.path.realpath)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if lint(options.files, options.build, Path(scratch), options.clang, options.jobs) else 1


if __name__ == "__main__":
    sys.exit(main())
