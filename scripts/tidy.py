"""Part of ./dev lint: runs clang-tidy on C++ files, most of whose time it would otherwise spend reading headers.

Files that the build joins are checked together. Those that have the same flags and the same large headers share one
precompiled header, which holds only what each of them includes anyway. A file that has passed is not checked again
until it, a header, a flag or the checks change.
"""

import argparse
import functools
import hashlib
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

CHECKS = Path(__file__).resolve().parent.parent / ".clang-tidy"
LIBRARY_HEADERS = ["gtest/gtest.h", "pybind11/pybind11.h", "nlohmann/json.hpp", "CLI/CLI.hpp"]
# A file takes the first of these that it includes.
KILN_HEADERS = ["kiln/kiln.h", "kiln/detail/kernel_tools.h", "kiln/kernel/op.h", "kiln/tensor.h"]
SMALLEST_GROUP = 3  # with fewer files, precompiling takes longer than it saves


@dataclass
class Command:
    directory: str
    file: str
    arguments: list[str]  # the compiler and its flags, without the files


def is_joined(file: str) -> bool:
    return Path(file).parent.name == "Unity"


def sources_of(file: str) -> list[str]:
    """The C++ files that a file of the build stands for: itself, or those that it joins."""
    files = re.findall(r'#include "(.*)"', Path(file).read_text()) if is_joined(file) else [file]
    return [os.path.realpath(name) for name in files if name.endswith(".cpp")]


def read_commands(build: Path) -> dict[str, Command]:
    """The build's C++ commands by source file, less its precompiled headers, which are another compiler's."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        arguments = words[: words.index("-o")]
        if "-Winvalid-pch" in arguments:
            arguments = arguments[: arguments.index("-Winvalid-pch")]
        command = Command(entry["directory"], os.path.realpath(entry["file"]), arguments)
        commands.update(dict.fromkeys(sources_of(entry["file"]), command))
    return commands


def write_database(commands: list[Command], folder: Path) -> Path:
    database = folder / "compile_commands.json"
    entries = [{"directory": c.directory, "file": c.file, "arguments": [*c.arguments, "-c", c.file]} for c in commands]
    database.write_text(json.dumps(entries))
    return database


def find_dependencies(database: Path, clang: str, jobs: int) -> dict[str, list[str]]:
    """All that each file includes, and itself. One that cannot be read is left out, and is clang-tidy's to report."""
    scan = [f"clang-scan-deps-{clang}", f"--compilation-database={database}", "--format=experimental-full"]
    scan += ["-j", str(jobs)]
    units = json.loads(subprocess.run(scan, stdout=subprocess.PIPE, check=False).stdout)["translation-units"]
    return {os.path.realpath(each["input-file"]): each["file-deps"] for unit in units for each in unit["commands"]}


def large_headers(dependencies: list[str]) -> tuple[str, ...]:
    """Those that are worth precompiling."""
    libraries, own = (
        [(name, path) for name in names for path in dependencies if path.endswith("/" + name)]
        for names in (LIBRARY_HEADERS, KILN_HEADERS)
    )
    # A library's header counts as a system header, and so goes unchecked, only if the include path finds it.
    return (*(name for name, _ in libraries), *(os.path.realpath(path) for _, path in own[:1]))


@functools.cache
def digest(file: str) -> str:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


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
    by_source = read_commands(build)
    compiler = next(iter(by_source.values())).arguments[0]
    compiler_headers = subprocess.check_output([compiler, "-print-file-name=include"], text=True).strip()
    all_commands = {command.file: command for command in by_source.values()}
    for command in all_commands.values():
        # Warnings are the build's to give. The compiler's own headers come last, for omp.h.
        command.arguments += ["-w", f"-idirafter{compiler_headers}"]
    commands = {by_source[file].file: by_source[file] for file in files if file in by_source}
    dependencies = find_dependencies(write_database(list(commands.values()), scratch), clang, jobs)
    # clang-tidy guesses flags from their neighbours for the files outside the build.
    neighbours = [Command(command.directory, file, command.arguments) for file, command in by_source.items()]
    write_database(list({command.file: command for command in [*neighbours, *commands.values()]}.values()), scratch)

    tidy = [f"clang-tidy-{clang}", "--quiet", f"--config-file={CHECKS}"]
    rules = [subprocess.check_output([tidy[0], "--version"], text=True), digest(str(CHECKS)), digest(__file__)]
    passed = build / "tidy-passed"
    passed.mkdir(exist_ok=True)
    marks = {}
    for file, included in dependencies.items():
        facts = [rules, commands[file].arguments, [(path, digest(path)) for path in included]]
        marks[file] = passed / hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    waiting = [file for file in commands if file not in marks or not marks[file].exists()]
    waiting += [file for file in files if file not in by_source]

    groups = defaultdict(list)
    for file in filter(dependencies.__contains__, waiting):
        groups[large_headers(dependencies[file]), language_flags(commands[file])].append(file)
    extra_flags = {file: ["--checks=-bugprone-suspicious-include"] * is_joined(file) for file in waiting}

    def check(file: str) -> bool:
        is_clean = run([*tidy, f"-p={scratch}", *extra_flags[file], file])
        if is_clean and file in marks:
            marks[file].touch()
        return is_clean

    with ThreadPoolExecutor(jobs) as pool:
        precompiled = []
        for number, ((headers, _), members) in enumerate(groups.items()):
            if headers and len(members) >= SMALLEST_GROUP:
                first, *others = sorted(members)  # the first reads the text, for the checks of macros and includes
                output = scratch / f"{number}.pch"
                precompiled.append(pool.submit(precompile, headers, commands[first], output, clang))
                for file in others:
                    extra_flags[file] += ["--extra-arg=-include-pch", f"--extra-arg={output}"]
        return all(job.result() for job in precompiled) and all(list(pool.map(check, waiting)))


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
