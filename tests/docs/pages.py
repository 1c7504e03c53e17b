"""Fails on a link to a file or heading that does not exist, and on a block of code that no test would pick up."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^( *)(```|~~~)(.*)\n((?:.*\n)*?)\1\2$", re.MULTILINE)
LINK = re.compile(r"""\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: *(\S+)|\b(?:src|href)="([^"]+)""", re.MULTILINE)
MENTION = re.compile(r"(?<![\w/.-])docs/[\w-]+\.md(?:#[\w-]+)?")  # of a page, in a comment or a message
CPP = {"cpp", "c++", "cuda"}
RUN = {*CPP, "python"}
QUOTED = {"cc", "cu"}  # from a lesson's files, which tests/lessons/pages_test.py checks
NOT_RUN = {"text", "sh", "cmake", "mermaid", "json", "csv", "diff"}


class Block(NamedTuple):
    language: str
    code: str
    lines: range  # of its code in the page, from 1


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for match in BLOCK.finditer(text):
        first = text.count("\n", 0, match.start(4)) + 1
        language = match[3] if match[2] == "```" else match[2] + match[3]
        yield Block(language, match[4], range(first, first + match[4].count("\n")))


def tested_pages(root=ROOT):
    """Those whose blocks the tests run. CMakeLists.txt finds the same."""
    return sorted([root / "README.md", *root.glob("docs/**/*.md"), *root.glob("examples/**/*.md")])


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """Those that GitHub gives the headings, where a repeated one gets a number."""
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    plain = [re.sub(r"\]\(.*?\)|[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    return {f"{name}-{i}" if i else name for name, count in Counter(plain).items() for i in range(count)}


def is_broken(link, file, folder):
    name, _, anchor = unquote(link).partition("#")
    target = folder / name if name else file
    return not target.exists() or (bool(anchor) and target.suffix == ".md" and anchor not in anchors_of(target))


def faults_of(root, name):
    file = root / name
    if file.suffix == ".md":
        links = ["".join(parts) for parts in LINK.findall(re.sub(r"`[^`\n]*`", "code", prose_of(file)))]
        broken = [link for link in links if not re.match(r"\w+:", link) and is_broken(link, file, file.parent)]
        for block in blocks_of(file):
            is_text = block.language in NOT_RUN or (not block.language and ";\n" not in block.code)
            is_quoted = block.language in QUOTED and name.startswith("examples/lessons/")
            if not is_text and not is_quoted and not (block.language in RUN and file in tested_pages(root)):
                yield f"{name}:{block.lines.start}: no test runs this block, whose language is '{block.language}'"
    else:
        text = file.read_text(encoding="utf-8", errors="replace")
        broken = [link for link in MENTION.findall(text) if is_broken(link, file, root)]
    yield from (f"{name}: broken link {link}" for link in broken)


def main():
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.split("\0")
    faults = [fault for name in names if (ROOT / name).is_file() for fault in faults_of(ROOT, name)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
