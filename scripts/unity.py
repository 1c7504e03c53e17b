"""Joins source files into fewer, larger ones, so that a quick build reads and instantiates their headers once.

Files are joined only where none can tell: no name that one file declares, or takes from a header of its own, appears
in a later one. So local names may repeat from file to file, and a missing include of kiln's is still an error. It reads
no more of C++ than this needs: clang-format starts each declaration of a namespace in the first column.

It prints the files to compile, as a CMake list.
"""

import argparse
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_LINES = 2000  # in one joined file, so that a change to one of its parts still compiles in seconds

COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"', re.DOTALL)
DECORATION = re.compile(r"\[\[.*?\]\]|(?:__launch_bounds__|alignas|decltype)\([^()]*\)|<[^<>()]*>")
DECLARATIONS = [
    re.compile(r"^(?:struct|class|enum class|enum|concept|#define) (\w+)"),
    re.compile(r"^(?:using|namespace) (\w+) ="),
    re.compile(r"^using [\w:]+::(\w+);"),
    re.compile(r"^KILN_\w+\((\w+)"),
    re.compile(r"^\s+extern __shared__ .*?(\w+)\[\]"),
    re.compile(r"^(?!template|namespace|using|static_assert|requires)\w.*?[ &*](\w+)(?:\[\w*\])?(?:\(| =|\{|;)"),
]


@dataclass(frozen=True)
class Text:
    """One source file or header, without those that it includes."""

    lines: int
    declared: frozenset[str]
    used: frozenset[str]
    includes: tuple[Path, ...]
    opened: frozenset[str]  # namespaces, by `using namespace`
    must_stand_alone: bool


@functools.cache
def headers_by_name() -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for folder in ROOT.iterdir():
        if folder.is_dir() and folder.name not in ("build", "out") and not folder.name.startswith("."):
            for path in sorted(folder.rglob("*h")):
                found.setdefault(path.name, []).append(path)
    return found


def find_header(name: str, includer: Path) -> list[Path]:
    """The project's headers that an include may mean."""
    if (includer.parent / name).is_file():
        return [(includer.parent / name).resolve()]
    return [path for path in headers_by_name().get(Path(name).name, []) if path.as_posix().endswith("/" + name)]


@functools.cache
def read(path: Path) -> Text:
    text = path.read_text(encoding="utf-8")
    includes = [
        h for name in re.findall(r'^#include ["<](.+?)[">]', text, re.MULTILINE) for h in find_header(name, path)
    ]
    code = re.sub(r"^#include.*", "", COMMENT_OR_STRING.sub("", text), flags=re.MULTILINE)
    declared: set[str] = set()
    for line in code.splitlines():
        plain = DECORATION.sub("", DECORATION.sub("", line)) if line[:1] != " " else line
        declared.update(next((match.groups() for rule in DECLARATIONS if (match := rule.match(plain))), ()))
        if line.startswith(("const", "inline const")):  # as in `constexpr int rows = 4, columns = 8;`
            declared.update(re.findall(r", (\w+) =", plain))
    return Text(
        lines=text.count("\n"),
        declared=frozenset(declared - {"operator"}),
        used=frozenset(re.findall(r"(?<![\w.])(?<!->)(?<!std::)[A-Za-z_]\w*", code)),
        includes=tuple(includes),
        opened=frozenset(re.findall(r"^using namespace ([\w:]+);", code, re.MULTILINE)),
        must_stand_alone=re.search(r"^#(define|undef|pragma (?!unroll|omp|GCC (unroll|ivdep)))", code, re.MULTILINE)
        is not None,
    )


def with_headers(path: Path) -> set[Path]:
    found, waiting = set(), [path]
    while waiting:
        if (file := waiting.pop()) not in found:
            found.add(file)
            waiting += read(file).includes
    return found


@dataclass
class Group:
    sources: list[Path] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)  # those and their headers

    def takes(self, source: Path, files: set[Path]) -> bool:
        first, text = read(self.sources[0]), read(source)
        if source.suffix != self.sources[0].suffix or first.opened != text.opened:
            return False
        if first.must_stand_alone or text.must_stand_alone:
            return False
        if sum(read(file).lines for file in self.sources) + text.lines > MOST_LINES:
            return False
        used = set().union(*(read(file).used for file in files - self.files))
        return all(used.isdisjoint(own_names(file)) for file in self.files - files)


@functools.cache
def own_names(path: Path) -> frozenset[str]:
    """What a file declares, less the functions that a source file defines for its headers."""
    if path.suffix not in (".cpp", ".cu"):
        return read(path).declared
    code = path.read_text(encoding="utf-8")
    local = " ".join(re.findall(r"^namespace \{$.*?^\}  // namespace$", code, re.MULTILINE | re.DOTALL))
    in_headers = set().union(*(read(header).declared for header in with_headers(path) - {path}))
    return frozenset(
        n for n in read(path).declared if n not in in_headers or re.search(rf"^\S.*\b{n}\b", local, re.MULTILINE)
    )


def join(sources: list[Path], folder: Path) -> list[Path]:
    groups: list[Group] = []
    for source in sorted(sources):
        files = with_headers(source)
        group = next((group for group in groups if group.takes(source, files)), None)
        if group is None:
            groups.append(group := Group())
        group.sources.append(source)
        group.files |= files

    folder.mkdir(parents=True, exist_ok=True)
    joined = []
    for group in groups:
        first = group.sources[0]
        path = folder / f"{first.parent.name}_{first.name}"
        text = "".join(f'#include "{file}"\n' for file in group.sources)
        if len(group.sources) > 1 and (not path.exists() or path.read_text(encoding="utf-8") != text):
            path.write_text(text, encoding="utf-8")
        joined.append(path if len(group.sources) > 1 else first)
    return joined


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the joined files go")
    parser.add_argument("sources", nargs="*", type=lambda name: Path(name).resolve())
    options = parser.parse_args()
    print(*join(options.sources, options.folder), sep=";", end="")
