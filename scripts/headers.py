"""Reads the declarations and doc comments of the public headers, for the API reference and the Python package.

It reads C++ as clang-format lays it out, and is no general parser. A doc comment covers the declarations below it, up
to the next comment or blank line.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOKEN = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\n\n|\w+|.""", re.DOTALL)


@dataclass
class Declaration:
    head: str  # up to its body or semicolon, on one line
    doc: str
    starts_group: bool  # whether a comment or a blank line lies above it
    body: list[str] | None = None  # the tokens between its braces
    note: str = ""  # the ///< comment after it


def tokens_of(text: str) -> list[str]:
    """Documented macros become declarations, and other directives go."""
    text = re.sub(r"^(///.*\n)#define (\w+\(.*?\))(?:.*\\\n)*.*", r"\1\2;", text, flags=re.MULTILINE)
    return TOKEN.findall(re.sub(r"^#(?:.*\\\n)*.*\n", "", text, flags=re.MULTILINE))


def take_until(closing: str, opening: str, tokens: Iterator[str]) -> list[str]:
    """The tokens up to the match of a bracket that was just read."""
    taken, depth = [], 1
    for token in tokens:
        depth += (token == opening) - (token == closing)
        if depth == 0:
            break
        taken.append(token)
    return taken


def declarations(body: list[str], is_public: bool = True) -> list[Declaration]:
    """The public declarations that lie directly in a file, a namespace or a class."""
    found: list[Declaration] = []
    head, doc, starts_group = "", "", True
    tokens = iter(body)
    for token in tokens:
        if token.startswith("///<"):
            if is_public and found:
                found[-1].note = token[5:]
        elif token.startswith("///"):
            doc, starts_group = f"{doc} {token[4:] or '¶'}".strip(), True  # ¶ ends a paragraph
        elif token == "\n\n":
            doc, starts_group = "", True
        elif token.startswith(("//", "/*")):
            continue
        elif token == ":" and head.strip() in ("public", "protected", "private"):
            head, starts_group, is_public = "", True, head.strip() == "public"
        elif token == "(":
            head += f"({''.join(t for t in take_until(')', '(', tokens) if not t.startswith(('//', '/*')))})"
        elif token == "{" and (not head[-1].isspace() or head.rstrip().endswith("=")):  # an initialiser
            head += f"{{{''.join(take_until('}', '{', tokens))}}}"
        elif token in (";", "{"):
            inside = take_until("}", "{", tokens) if token == "{" else None
            if head.strip():
                if is_public:
                    found.append(Declaration(" ".join(head.split()), doc, starts_group, inside))
                doc, starts_group = "", False
            head = ""
        else:
            head += token
    return found


def namespaces(path: Path) -> list[tuple[str, str, list[str]]]:
    """The name, doc comment and tokens of each namespace of a header that is not a `detail`."""
    return [
        (d.head.removeprefix("namespace "), d.doc, d.body)
        for d in declarations(tokens_of(path.read_text(encoding="utf-8")))
        if d.head.startswith("namespace ") and d.body is not None and "detail" not in d.head
    ]
