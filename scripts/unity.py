"""Joins source files into fewer, larger ones, so that a build reads and instantiates their headers once.

Files are joined only where none can tell: no name that one file declares, or takes from a header of its own, appears
in a later one that can see its namespace. So local names may repeat from file to file, and a missing include of kiln's
is still an error. It reads no more of C++ than this needs: clang-format starts each declaration of a namespace in the
first column, and ends the namespace with a comment.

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
NAMESPACE_START = re.compile(r"^namespace ?([\w:]*) \{\s*$")
NAMESPACE_END = re.compile(r"^\}  // namespace.*|(^namespace.* \{\n(?!namespace).*\n)\}$", re.MULTILINE)
QUALIFIER = re.compile(r"\b\w+::|namespace (?:\w+ = )?[\w:]+;")
DECLARATIONS = [
    re.compile(r"^(?:struct|class|enum class|enum|concept|#define) (\w+)"),
    re.compile(r"^(?:using|namespace) (\w+) ="),
    re.compile(r"^KILN_\w+\((\w+)"),
    re.compile(r"^\s+extern __shared__ .*?(\w+)\[\]"),
    re.compile(r"^(?!template|namespace|using|static_assert|requires)\w.*?[ &*](\w+)(?:\[\w*\])?(?:\(| =|\{|;)"),
]


Namespace = tuple[str, ...]  # such as ("kiln", "detail"); one without a name counts as the one round it
Name = tuple[Namespace, str]


@dataclass(frozen=True)
class Text:
    """One source file or header, without those that it includes."""

    lines: int
    declared: frozenset[Name]
    used: frozenset[str]
    includes: tuple[Path, ...]
    usings: frozenset[Name]  # its lines that start with `using` and declare nothing new, so that they may repeat
    inside: frozenset[Namespace]  # those that hold its code
    qualifiers: frozenset[str]  # the namespaces that it names
    must_stand_alone: bool

    def sees(self, namespace: Namespace) -> bool:
        return namespace in self.inside or namespace[-1] in self.qualifiers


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


def names_declared_by(line: str) -> set[str]:
    plain = DECORATION.sub("", DECORATION.sub("", line)) if line[:1] != " " else line
    names = set(next((match.groups() for rule in DECLARATIONS if (match := rule.match(plain))), ()))
    if line.startswith(("const", "inline const")):  # as in `constexpr int rows = 4, columns = 8;`
        names.update(re.findall(r", (\w+) =", plain))
    return names - {"operator"}


@functools.cache
def read(path: Path) -> Text:
    text = path.read_text(encoding="utf-8")
    includes = [
        h for name in re.findall(r'^#include ["<](.+?)[">]', text, re.MULTILINE) for h in find_header(name, path)
    ]
    code = NAMESPACE_END.sub(r"\1@", text)
    code = re.sub(r"^#include.*", "", COMMENT_OR_STRING.sub("", code), flags=re.MULTILINE)
    declared: set[Name] = set()
    usings: set[Name] = set()
    stack: list[Namespace] = [()]
    inside = set(stack)
    for line in code.splitlines():
        if start := NAMESPACE_START.match(line):
            stack.append(stack[-1] + tuple(re.findall(r"\w+", start[1])))
            inside.update(stack[-1][: depth + 1] for depth in range(len(stack[-1])))
        elif line == "@":
            stack = stack[:-1] or [()]
        elif re.match(r"using (namespace )?[\w:]+;", line):
            usings.add((stack[-1], line.partition(";")[0]))
        else:
            namespace = () if re.match(r"#define|\s", line) else stack[-1]  # a macro or shared memory knows none
            declared.update((namespace, name) for name in names_declared_by(line))
    if len(stack) > 1:  # the end of a namespace was missed, so a name may lie anywhere
        declared = {((), name) for _, name in declared}
    return Text(
        lines=text.count("\n"),
        declared=frozenset(declared),
        used=frozenset(re.findall(r"(?<![\w.])(?<!->)(?<!std::)(?!std::)[A-Za-z_]\w*", code)),
        includes=tuple(includes),
        usings=frozenset(usings),
        inside=frozenset(inside),
        qualifiers=frozenset(re.findall(r"\w+", " ".join(QUALIFIER.findall(code)))),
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
        if source.suffix != self.sources[0].suffix:
            return False
        if first.must_stand_alone or text.must_stand_alone:
            return False
        if sum(read(file).lines for file in self.sources) + text.lines > MOST_LINES:
            return False
        hidden, new = self.files - files, files - self.files
        for namespace, using in set().union(*(read(file).usings for file in hidden)) - text.usings:
            is_for_all = using.startswith("using namespace")
            if any(t.sees(namespace) and (is_for_all or using.split(":")[-1] in t.used) for t in map(read, new)):
                return False
        return not any(can_tell(later, earlier) for earlier in hidden for later in new)


@functools.cache
def can_tell(later: Path, earlier: Path) -> bool:
    """Whether one file's code could mean something else after the declarations of another."""
    text = read(later)
    if any((*namespace, name) in read(earlier).inside for namespace, name in text.declared):
        return True
    return any(name in text.used and text.sees(namespace) for namespace, name in own_names(earlier))


@functools.cache
def own_names(path: Path) -> frozenset[Name]:
    """What a file declares, less the functions that a source file defines for its headers."""
    if path.suffix not in (".cpp", ".cu"):
        return read(path).declared
    code = path.read_text(encoding="utf-8")
    local = " ".join(re.findall(r"^namespace \{$.*?^\}  // namespace$", code, re.MULTILINE | re.DOTALL))
    in_headers = {name for header in with_headers(path) - {path} for _, name in read(header).declared}
    return frozenset(
        (namespace, name)
        for namespace, name in read(path).declared
        if name not in in_headers or re.search(rf"^\S.*\b{name}\b", local, re.MULTILINE)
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
