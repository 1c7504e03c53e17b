"""ran.py GCOV OBJECT...: fails if a C++ block of the manual, or a function that one defines, was built but has not run.

Each block is compiled under a #line that names its page, so gcov's counts are by the lines of the pages.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from pages import CPP, ROOT, blocks_of, tested_pages

# A block that holds one of these is only compiled.
EXCUSED = (
    r"^// \w+\.cu\n",  # it needs a GPU
    r"\bCudaKernel\b",  # likewise
    r"\.timed_samples\b",  # finding the floor takes a second and 1 GiB
)
HAS_BODY = re.compile(r"\)[\w ]*\{")


def read_counts(gcov, objects):
    """How often each line has run, and the functions that start on each, by page and line."""
    data = [path for name in objects if (path := Path(name).with_suffix(".gcda")).exists()]
    output = subprocess.run([gcov, "--json-format", "--stdout", *data], check=True, stdout=subprocess.PIPE).stdout
    lines, functions = Counter(), Counter()
    for report in output.splitlines():
        for file in json.loads(report)["files"]:
            page = Path(file["file"]).resolve()
            for line in file["lines"]:
                lines[page, line["line_number"]] += line["count"]
            for function in file["functions"]:
                if "{lambda" not in function["demangled_name"]:
                    functions[page, function["start_line"]] += function["execution_count"]
    return lines, functions


def faults_of(page, lines, functions):
    for block in blocks_of(page):
        if block.language not in CPP or any(re.search(excuse, block.code) for excuse in EXCUSED):
            continue
        counts = [lines[page, line] for line in block.lines if (page, line) in lines]
        if not any(counts) and (counts or HAS_BODY.search(block.code)):  # an unused class leaves no code at all
            yield block.lines.start, "block"
        else:
            yield from ((line, "function") for line in block.lines if functions.get((page, line)) == 0)


def main():
    counts = read_counts(sys.argv[1], sys.argv[2:])
    faults = [
        f"{page.relative_to(ROOT)}:{line}: no test has run this {kind}. Call it from the page, or from tests/docs/"
        for page in tested_pages()
        for line, kind in faults_of(page, *counts)
    ]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
