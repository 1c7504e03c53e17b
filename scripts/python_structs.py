"""The structs and classes that cross between C++ and Python: results, options, and objects with methods."""

import re
import textwrap
from dataclasses import replace

from headers import Declaration, declarations
from signatures import Api, in_python_words

HEAD = re.compile(r"(?:virtual |const )?([\w:<>]+)&? (\w+)\(")  # of a function: its result and its name

# A result's C++ types, and their annotations.
ANNOTATIONS = {
    "void": "None",
    "double": "float",
    "int64_t": "int",
    "uint64_t": "int",
    "size_t": "int",
    "std::string": "str",
    "Shape": "tuple[int, ...]",
    "DType": "_types.dtype",
    "Device": "_types.device",
    "TensorList": "list[Tensor]",
    "Metadata": "dict[str, str]",
    "StateDict": "dict[str, Tensor]",
}


def annotation_of(kind: str) -> str:
    if match := re.fullmatch(r"std::(vector|optional)<(.*)>", kind):
        return ("list[{}]" if match[1] == "vector" else "{} | None").format(annotation_of(match[2]))
    return ANNOTATIONS.get(kind, kind)


def docstring(text: str) -> list[str]:
    return [f'"""{in_python_words(text)} """'.replace('. """', '."""')] if text else []


class Struct:
    """A struct's data members, and the types that it declares."""

    def __init__(self, declared: Declaration, outer: "Struct | None" = None) -> None:
        self.name, _, self.base = declared.head.removeprefix("struct ").partition(" : ")
        self.doc, self.outer = declared.doc, outer
        self.enums: dict[str, str] = {}  # the names of each one's values, in quotes
        self.structs: dict[str, Struct] = {}
        self.fields: list[tuple[str, str, str]] = []  # type, name and comment
        for each in declarations(declared.body or []):
            if each.head.startswith("enum class "):
                values = (f'"{token}"' for token in each.body or () if token.isidentifier())
                self.enums[each.head.split()[2]] = ", ".join(values)
            elif each.head.startswith("struct "):
                self.structs[each.head.split()[1]] = Struct(each, self)
            elif match := re.fullmatch(r"(?!template)([^(*]+) (\w+) = .*", each.head):
                self.fields.append((match[1], match[2], each.note or each.doc))

    def values_of(self, kind: str) -> str:
        """Empty unless the type is an enumeration, which crosses as the name of its value."""
        return self.enums.get(kind) or (self.outer.values_of(kind) if self.outer else "")

    def python_class(self, base: str) -> str:
        """A named tuple, or with any other base or none a frozen dataclass."""
        lines = docstring(self.doc)
        bases = {each.base for each in self.structs.values()}
        for name, each in self.structs.items():
            lines.append(each.python_class(each.base or ("" if name in bases else "NamedTuple")))
        for kind, name, doc in self.fields:
            values = self.values_of(kind)
            lines += [f"{name}: {'str' if values else annotation_of(kind)}", *docstring(values or doc)]
        decorator = "" if base == "NamedTuple" else f"@dataclass(frozen=True, repr={self.outer is not None})\n"
        return f"{decorator}class {self.name}({base}):\n" + textwrap.indent("\n".join(lines), "    ")

    def to_python(self, value: str, first: tuple[str, ...] = ()) -> str:
        """The C++ that makes an instance of that class. `first` are the arguments that its base takes."""
        inherited = self.outer.structs[self.base].fields if self.outer and self.base else []
        arguments = list(first)
        for kind, name, _ in inherited + self.fields:
            member = f"{value}.{name}"
            if values := self.values_of(kind):
                member = f"std::array{{{values}}}[static_cast<size_t>({member})]"
            elif item := self.structs.get(kind.removeprefix("std::vector<").removesuffix(">")):
                member = f"list_of({member}, [](const auto& item) {{ return {item.to_python('item')}; }})"
            arguments.append(member)
        owner = f'result_class("{(self.outer or self).name}")' + f'.attr("{self.name}")' * bool(self.outer)
        return f"{owner}({', '.join(arguments)})"

    def option_reader(self, full_name: str) -> str:
        """The C++ that sets a member by its name. Members that hold a function or a pointer are left to the caller."""
        names = [name for kind, name, _ in self.fields if not kind.endswith("Function")]
        rows = "".join(f'  if (name == "{name}") return o.read("{name}", into.{name});\n' for name in names)
        head = f"bool set_option(const Options& o, const std::string& name, {full_name}& into)"
        return f"{head} {{\n{rows}  return false;\n}}"


def bound_class(api: Api, full_name: str, methods: list[str]) -> tuple[str, str]:
    """The C++ that binds these methods of a class, which run without the GIL, and the stub."""
    space, _, name = f"kiln::{full_name}".rpartition("::")
    declared = api.types[f"kiln::{full_name}"]
    base = declared.head.partition(" : public ")[2]
    binding = [f'  py::class_<{full_name}{f", {space}::{base}" * bool(base)}>(module, "{name}")']
    stub = [f"class {name}({base}):"]
    for each in declarations(declared.body or [], is_public=False):
        match = HEAD.match(each.head)
        if name in methods and re.match(rf"(explicit )?{name}\((?!{name}&&)", each.head):
            made = api.signature(space, name, each.head, "", "")
            refers_to_it = ", py::keep_alive<1, 2>()" * (made.arguments[0].type == "Optimizer")
            body = made.as_lambda(space, "without_gil([&] {{ return {}; }})")
            binding.append(f".def(py::init({body}){refers_to_it})")
            stub.append(replace(made, name="__init__").stub("None", "self"))
        elif match and match[2] in methods:
            binding.append(f'.def("{match[2]}", &{full_name}::{match[2]}, WithoutGil())')
            stub.append(api.signature(space, match[2], each.head, "", "").stub(annotation_of(match[1]), "self"))
    return "\n      ".join(binding) + ";", "\n    ".join(stub)
