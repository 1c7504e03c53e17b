"""Whole CUDA programs in the simulator. The argument is the folder in which the simulator is kept."""

import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAMS = Path(__file__).resolve().parent / "programs"
SIMULATOR = PROGRAMS.parents[2] / "examples/lessons/simulator"
BUILD = Path(sys.argv[1])

sys.path.insert(0, str(SIMULATOR))
from simulate import build_program  # noqa: E402

REPORTS = {
    "overrun": r"out of bounds in copy: thread \(32, 0, 0\) .* at byte 128 of the memory allocated at mistakes.cu:\d+,",
    "host": "out of bounds in copy: .* outside the GPU's memory",
    "null": "out of bounds in copy: .* through a null pointer",
    "freed": r"out of bounds in copy: .* which was freed at mistakes.cu:\d+",
    "global_race": "global-memory race in add_up",
    "shared_race": "shared-memory race in mirror",
    "no_shared_bytes": "out of bounds in mirror: .* the dynamic shared memory, which has 0 bytes",
    "atomic": "out of bounds in tally: .* atomically updates",
    "too_many_threads": "invalid launch of copy",
    "dereference": "host code reads 4 bytes at byte 4 of .* which is on the GPU",
    "long_copy": "cudaMemcpy writes 256 bytes .* which has 128 bytes",
    "wrong_way": "cudaMemcpy writes 128 bytes in the host's memory",
    "free_inside": "cudaFree of a pointer that cudaMalloc did not give",
    "free_twice": "cudaFree of .* which was freed at",
}


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False)


def simulate(*arguments):
    return run(sys.executable, "-B", SIMULATOR / "simulate.py", "--build", BUILD, *arguments)


class Programs(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def test_a_right_program_keeps_its_arguments_output_and_status(self):
        done = simulate(PROGRAMS / "features.cu", "--flag")
        self.assertEqual(done.stdout, "a kernel prints <<<1000>>> __global__ {\nok --flag\n", done.stderr)
        self.assertEqual(done.returncode, 3)
        # One warp loads 128 bytes and stores as many. Constant memory is not counted.
        self.assertRegex(done.stderr, r"\n  smooth +1 +2 +4\.0 +4\.0 +0 +5 +0 +- +1\n")
        self.assertRegex(done.stderr, r"\n  fill +3 +3 ")
        self.assertEqual(len(re.findall(r"\n  apply \[.*width = 32", done.stderr)), 2)

    def test_each_mistake_is_reported_at_its_line(self):
        source = PROGRAMS / "mistakes.cu"
        program = build_program(source, BUILD, self.scratch)
        lines = source.read_text().splitlines()
        self.assertEqual(run(program, "none").returncode, 0)
        for name, report in REPORTS.items():
            with self.subTest(name):
                (line,) = [i for i, text in enumerate(lines, 1) if name in text.partition("  // ")[2].split(", ")]
                done = run(program, name)
                self.assertRegex(done.stderr, f"^mistakes.cu:{line}: {report}")
                self.assertEqual(done.returncode, 1)

    def test_what_cannot_be_built_is_refused(self):
        source = self.scratch / "my file.cu"
        for text, message in [
            (None, "there is no file"),
            (b"__global__ void k() {}\nint main() { k<<<1, 1>>(); }", r"my file.cu:2: a launch is written"),
            (b"\xef\xbb\xbf// \xe9\r\n__global__ void k() {}\r\nvoid f() { k<<<1,\r\n1>>>();\r\nx; }", "my file.cu:5:"),
        ]:
            with self.subTest(message):
                if text is not None:
                    source.write_bytes(text)
                done = simulate(source)
                self.assertRegex(done.stderr, message)
                self.assertNotIn("Traceback", done.stderr)
                self.assertEqual(done.returncode, 1)


unittest.main(argv=sys.argv[:1])
