"""A C++ function or constructor as Python sees it: its arguments, with the members of its options, and its docstring.

docs/architecture.md gives the rules, under "Adding an op".
"""

import re
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from headers import Declaration, declarations, namespaces, take_until

# The C++ types that have a conversion in python/src/, and their annotations.
ANNOTATIONS = {
    "Tensor": "Tensor",
    "TensorList": "Sequence[Tensor]",
    "Operand": "Tensor | float",
    "Scalar": "float",
    "double": "float",
    "int": "int",
    "int64_t": "int",
    "uint64_t": "int",
    "size_t": "int",
    "bool": "bool",
    "std::string": "str",
    "std::string_view": "bytes",
    "StateDict": "dict[str, Tensor]",
    "Metadata": "dict[str, str]",
    "Optimizer": "Optimizer",
    "Schedule": "Schedule",
    "Shape": "Ints",
    "Dims": "Ints",
    "Size2d": "Ints",
    "Padding": "Ints | str",
    "Padding3d": "Ints | str",
    "AxisSizes": "Ints",
    "AxisFactors": "float | Sequence[float]",
    "DType": "DTypeLike",
    "Device": "DeviceLike",
    "std::vector<int64_t>": "Sequence[int]",
    "std::vector<double>": "Sequence[float]",
    "std::vector<std::string>": "Sequence[str]",
    "std::pair<double, double>": "tuple[float, float]",
    "std::array<double, 2>": "tuple[float, float]",
    "std::array<double, 3>": "tuple[float, float, float]",
}

# A doc comment's C++ words, and Python's for them.
WORDS = {
    r"\bx\b": "input",
    r"\bf(16|32|64)\b": r"float\1",
    r"\bbf16\b": "bfloat16",
    r"\bu8\b": "uint8",
    r"\bthrows\b": "raises",
    r"\bi(32|64)\b": r"int\1",
    r"`\{\}`|`std::nullopt`|\bundefined\b": "None",
    r"`Padding::same`": '"same"',
}

KEYWORD_ONLY = re.compile(r" ?Python takes the options from `(\w+)` on by keyword only\.")
IGNORED = re.compile(r" ?Python also takes `(\w+)=(True|False)`, and ignores it\.")


class Unsupported(Exception):
    """A declaration has no Python form."""


@dataclass
class Argument:
    type: str
    name: str
    default: str | None  # in C++
    doc: str = ""
    choices: tuple[str, ...] = ()  # of an enumeration
    is_optional: bool = False  # a tensor with no default, which may yet be None

    @property
    def keyword(self) -> str:
        return "input" if self.name == "x" else self.name

    @property
    def annotation(self) -> str:
        if self.name == "path":
            return "Path"
        inner = self.type.removeprefix("std::optional<").removesuffix(">") if "optional<" in self.type else self.type
        if not self.choices and inner not in ANNOTATIONS:
            raise Unsupported(f"the type {self.type} of `{self.name}` has no Python form")
        may_be_none = self.is_optional or inner != self.type or self.default == "{}"
        return ("str" if self.choices else ANNOTATIONS[inner]) + " | None" * may_be_none

    @property
    def in_python(self) -> str:
        if self.default is None:
            return f"{self.keyword}: {self.annotation}"
        literal = {"{}": "None", "true": "True", "false": "False"}.get(self.default, self.default.replace("'", "_"))
        literal = f'"{literal.partition("::")[2]}"' if self.choices else literal.replace("{", "(").replace("}", ")")
        return f"{self.keyword}: {self.annotation} = {literal}"

    @property
    def received(self) -> tuple[str, str]:
        """The type in which the extension receives it, and the C++ that makes the declared type of an @ of that."""
        if self.choices:
            names = ", ".join(f'"{choice}"' for choice in self.choices)
            return "std::string", f'static_cast<{self.type}>(choice(@, "{self.name}", {{{names}}}))'
        if self.type == "Device" and self.default == "{}":
            return "std::optional<Device>", "@.value_or(Device())"
        return "Shape" if self.type == "Dims" and self.default is None else self.type, "@"

    @property
    def explanation(self) -> str:
        """What its type and its comment tell a Python user."""
        quoted = [f'"{choice}"' for choice in self.choices]
        if self.choices:
            return f"{', '.join(quoted[:-1])} or {quoted[-1]}. {self.doc}"
        return self.doc or 'One number or two, "same" or "valid".' * (self.type == "Padding")


@dataclass
class Signature:
    name: str
    plain: list[Argument]
    struct: str  # of the options, if there are any
    options: list[Argument]
    paragraphs: list[str]
    keyword_only: str | None  # the first option that is

    @property
    def arguments(self) -> list[Argument]:
        return self.plain + self.options

    def parameters(self, extra: list[str] | None = None) -> str:
        """For a `def`. The `extra` ones come last, by keyword only."""
        parts = ["*, " * (each.name == self.keyword_only) + each.in_python for each in self.arguments]
        parts += [f"{name}: bool = {value}" for name, value in IGNORED.findall(self.paragraphs[0])]
        return ", ".join(parts + ["*"] * bool(extra and not self.keyword_only) + (extra or []))

    def docstring(self) -> str:
        """For the first line of a body."""
        first = IGNORED.sub(r" `\1` changes nothing.", self.paragraphs[0])
        options = [f"{each.name}: {each.explanation}" for each in self.arguments if each.explanation]
        paragraphs = [[first], options, *([paragraph] for paragraph in self.paragraphs[1:] if paragraph)]
        text = "\n\n".join("\n".join(map(in_python_words, lines)) for lines in paragraphs if lines)
        text = text.replace("\\", "\\\\") + "\n" * ("\n" in text or text.endswith('"'))
        return textwrap.indent(f'"""{text}"""', "    ", lambda line: line != "\n")

    def stub(self, result: str, *first: str) -> str:
        """The extension's function, which takes its arguments by position."""
        typed = [*first, *(f"{each.keyword}: {each.annotation.replace('Path', 'bytes')}" for each in self.arguments)]
        return f"def {self.name}({', '.join(typed + ['/'] * bool(typed))}) -> {result}: ..."

    def as_lambda(self, space: str, form: str = "{}") -> str:
        """The C++ of that function. `form` goes round the call."""
        taken = (f"{'const ' * (each.type != 'Optimizer')}{each.received[0]}& {each.name}" for each in self.arguments)
        call = self.call(space, [each.received[1].replace("@", each.name) for each in self.arguments])
        return f"+[]({', '.join(taken)}) {{ return {form.format(call)}; }}"

    def call(self, space: str, values: list[str]) -> str:
        """The C++ that calls it with a value for each argument."""
        count = len(self.plain)
        options = [f"{self.struct}{{{', '.join(values[count:])}}}"] if self.struct else []
        return f"{space}::{self.name}({', '.join(values[:count] + options)})"


def in_python_words(text: str) -> str:
    for pattern, replacement in WORDS.items():
        text = re.sub(pattern, replacement, text)
    return textwrap.fill(text, 112)


class Api:
    """The declarations of some headers, each with the doc comment that covers it."""

    def __init__(self, paths: list[Path]) -> None:
        self.declared: list[tuple[str, str, Declaration]] = []  # with its namespace, and that's doc comment
        self.types: dict[str, Declaration] = {}  # by full name
        for space, space_doc, body in (found for path in paths for found in namespaces(path)):
            doc = ""
            for each in declarations(body):
                doc = each.doc if each.starts_group else doc
                self.declared.append((space, space_doc, replace(each, doc=doc)))
                if (match := re.match(r"(?:struct|class|enum class) (\w+)", each.head)) and each.body is not None:
                    self.types[f"{space}::{match[1]}"] = each

    def full_name(self, space: str, name: str) -> str:
        return f"{space}::{name}" if f"{space}::{name}" in self.types else f"kiln::{name}"

    def argument(self, text: str, doc: str = "") -> Argument:
        match = re.fullmatch(r"(?:const )?(.+?)&? (\w+)(?: = (.+))?", text.strip())
        if not match:
            raise Unsupported(f"cannot read the argument `{text}`")
        kind = self.types.get(f"kiln::{match[1]}")
        if kind is None or not kind.head.startswith("enum") or match[1] in ANNOTATIONS:
            return Argument(match[1], match[2], match[3], doc)
        choices = tuple(token for token in kind.body or () if token.isidentifier())
        return Argument(match[1], match[2], match[3], doc or kind.doc, choices)

    def fields(self, struct: str) -> list[Argument]:
        members = declarations(self.types[struct].body or [])
        return [self.argument(each.head, each.note or each.doc) for each in members if each.body is None]

    def signature(self, space: str, name: str, head: str, doc: str, space_doc: str) -> Signature:
        inside = "".join(take_until(")", "(", iter(head.partition("(")[2])))
        plain = [self.argument(text) for text in re.findall(r"(?:<[^>]*>|\{[^}]*\}|[^,])+", inside)]
        for each in plain:
            each.is_optional = f"optional `{each.name}`" in doc
        has_options = plain and plain[-1].type.endswith(("Options", "ProbsOrLogits"))
        struct = self.full_name(space, plain.pop().type) if has_options else ""
        struct_doc = re.match(r"Options of .*?\. (.*)", self.types[struct].doc) if struct else None
        keyword_only = KEYWORD_ONLY.search(doc)
        options = self.fields(struct) if struct else []
        if "Python " in IGNORED.sub("", KEYWORD_ONLY.sub("", doc)):
            raise Unsupported("its comment has a sentence on Python that is not one of the known forms")
        if keyword_only and keyword_only[1] not in (each.name for each in options):
            raise Unsupported(f"it has no option `{keyword_only[1]}`")
        paragraphs = [KEYWORD_ONLY.sub("", doc), struct_doc[1] if struct_doc else "", space_doc]
        return Signature(name, plain, struct, options, paragraphs, keyword_only[1] if keyword_only else None)
