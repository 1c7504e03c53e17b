"""Writes the part of the Python package that follows from the public headers: ops, layers, optimizers and schedules.

Each gets a binding in C++, which takes its arguments by position, and a Python function or class with keywords,
defaults and a docstring. One that the package defines by hand gets only the binding.
"""

import argparse
import re
import sys
import textwrap
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from headers import ROOT, Declaration, declarations
from signatures import Api, Argument, Signature, Unsupported

PACKAGE = ROOT / "python/kiln"
HEADERS = [
    "core/include/kiln/tensor.h",
    "ops/include/kiln/ops/*.h",
    "nn/include/kiln/nn/*.h",
    "nn/include/kiln/optim/*.h",
]
NOTICE = "Written by scripts/python_bindings.py from the public headers. Edit those."

# For each C++ result: its annotation in the extension and in the package, and how the second is made of the first.
RESULTS = {
    "Tensor": ("Tensor", "Tensor", "{}"),
    "TensorList": ("list[Tensor]", "tuple[Tensor, ...]", "tuple({})"),
    "ValuesAndIndices": ("list[Tensor]", "ValuesAndIndices", "ValuesAndIndices(*{})"),
    "Schedule": ("Schedule", "Schedule", "Schedule._of({})"),
    "bool": ("bool", "bool", "{}"),
    "double": ("float", "float", "{}"),
    "void": ("None", "None", "{}"),
}

COMMON = """from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import _kiln
from .._types import DeviceLike, DTypeLike, Ints

if TYPE_CHECKING:
    from .._tensor import Tensor
"""

# The files to write. Each $name is a list that the functions below fill.
FILES = {
    "_ops/functions.py": COMMON
    + "\nfrom .factory import _leaf, _shape\n$imports\n\n__all__ = [\n$op_names\n]\n$functions",
    "_ops/methods.py": '''from .. import _kiln
from . import functions


class FunctionMethods(_kiln.TensorBase):
    """The part of Tensor in which `x.f(...)` is `kiln.f(x, ...)`."""

    __slots__ = ()

$methods''',
    "nn/_generated.py": COMMON
    + "\nfrom . import _forwards\nfrom ._layer import Layer\nfrom ._module import Parameter\n"
    + "\n__all__ = [\n$layer_names\n]\n$layers",
    "nn/init.py": '"""First values for parameters."""\n\n' + COMMON + "\n__all__ = [\n$init_names\n]\n$init",
    "optim/_generated.py": COMMON
    + "\nfrom ._optimizers import Optimizer, Params\nfrom ._schedules import Schedule\n"
    + "\n__all__ = [\n$optim_names\n]\n$optim",
    "_kiln_generated.pyi": """from collections.abc import Sequence

from ._kiln import Schedule
from ._tensor import Tensor
from ._types import DeviceLike, DTypeLike, Ints

$stubs""",
}

SOURCE = """#include "generated.h"

void kiln::python::bind_generated(py::module_& module) {
$bindings
}

kiln::python::Node kiln::python::make_layer(const std::string& kind, const py::dict& given) {
  const Options o(kind, given);
$make_layer
  fail("there is no layer ", kind);
}

kiln::optim::Optimizer* kiln::python::add_group(optim::Optimizer* optimizer, const std::string& kind,
                                                const TensorList& params, const py::dict& given) {
  const Options o(kind, given);
$add_group
  fail("there is no optimizer ", kind);
}"""

parts: defaultdict[str, list[str]] = defaultdict(list)


def defined_in(path: Path, indent: str = "") -> list[str]:
    """The public functions and classes of a hand-written file, or with an indent its methods."""
    found = re.findall(rf"^{indent}(?:def|class) ([a-zA-Z]\w*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return list(dict.fromkeys(found))


def is_written_in_nn(name: str) -> bool:
    return any(name in defined_in(path) for path in PACKAGE.glob("nn/*.py"))


def received(argument: Argument) -> tuple[str, str]:
    """The type in which the extension receives an argument, and the C++ that makes the declared type of it."""
    if argument.choices:
        names = ", ".join(f'"{choice}"' for choice in argument.choices)
        return "std::string", f'static_cast<{argument.type}>(choice(@, "{argument.name}", {{{names}}}))'
    if argument.type == "Device" and argument.default == "{}":
        return "std::optional<Device>", "@.value_or(Device())"
    return "Shape" if argument.type == "Dims" and argument.default is None else argument.type, "@"


def by_name(argument: Argument) -> str:
    """The C++ that takes an argument out of the `Options`."""
    kind, conversion = received(argument)
    return conversion.replace("@", f'o.get<{kind}>("{argument.name}")')


def add_binding(space: str, result: str, function: Signature) -> None:
    taken = ", ".join(f"const {received(each)[0]}& {each.name}" for each in function.arguments)
    call = function.call(space, [received(each)[1].replace("@", each.name) for each in function.arguments])
    call = f"to_list({call})" if result == "ValuesAndIndices" else call
    parts["bindings"].append(f'  define(module, "{function.name}", +[]({taken}) {{ return {call}; }});')
    typed = "".join(f"{each.keyword}: {each.annotation}, " for each in function.arguments)
    parts["stubs"].append(f"def {function.name}({typed}{'/' * bool(typed)}) -> {RESULTS[result][0]}: ...")


def wrapper(result: str, function: Signature) -> str:
    _, annotation, conversion = RESULTS[result]
    values, parameters = [each.keyword for each in function.arguments], function.parameters()
    if function.struct in ("kiln::TensorOptions", "kiln::LikeOptions"):  # a factory
        parameters = replace(function, keyword_only="dtype").parameters(["requires_grad: bool = False"])
        conversion = "_leaf({}, requires_grad)"
        if [each.type for each in function.plain] == ["Shape"]:
            parameters = "*sizes: Ints, size: Ints | None = None," + parameters.partition("*,")[2]
            values[0] = "_shape(sizes, size)"
    body = "return " * (result != "void") + conversion.format(f"_kiln.{function.name}({', '.join(values)})")
    return f"\n\ndef {function.name}({parameters}) -> {annotation}:\n{function.docstring()}\n    {body}"


def add_function(space: str, result: str, function: Signature) -> None:
    add_binding(space, result, function)
    if (module := space.rpartition("::")[2]) in ("optim", "init"):
        parts[f"{module}_names"].append(f'    "{function.name}",')
        parts[module].append(wrapper(result, function))
        return
    if (listed := f'    "{function.name}",') not in parts["op_names"]:
        parts["op_names"].append(listed)
        parts["functions"].append(wrapper(result, function))
    is_method = [(each.name, each.type in ("Tensor", "Operand")) for each in function.plain[:1]] == [("x", True)]
    if is_method and function.name not in defined_in(PACKAGE / "_tensor.py", "    "):
        parts["methods"].append(f"    {function.name} = functions.{function.name}")


def add_layer(layer: Signature, members: list[Declaration]) -> None:
    """`members` are its public ones, with those that it inherits."""
    lengths = ("kernel_size", "stride", "dilation") if layer.name == "Conv1d" else ()  # each may be (3,) too
    values = [f'o.length("{each.name}")' if each.name in lengths else by_name(each) for each in layer.arguments]
    parts["make_layer"].append(f'  if (kind == "{layer.name}") return node_of({layer.call("nn", values)});')
    for each in layer.arguments:
        each.type = "Shape" if each.name in lengths else each.type

    tensors = ""
    for member in members:
        if (name := member.head.removeprefix("Tensor& ")).isidentifier():
            may_be_none = "undefined" in member.note + layer.paragraphs[-1]
            kind = "Parameter" if name.startswith(("weight", "bias")) else "Tensor"
            tensors += f"    {name}: {kind}{' | None' * may_be_none}\n"
    has_own_forward = f"{layer.name}Forward" in defined_in(PACKAGE / "nn/_forwards.py")
    base = f"_forwards.{layer.name}Forward" if has_own_forward else "Layer"
    has_tensors = bool(tensors) or has_own_forward
    placing = ["device: DeviceLike | None = None", "dtype: DTypeLike | None = None"] * has_tensors
    passed = [f'"{layer.name}"', *["device, dtype"] * has_tensors, *(f"{a.name}={a.name}" for a in layer.arguments)]
    parts["layer_names"].append(f'    "{layer.name}",')
    parts["layers"].append(python_class(layer, base, tensors, layer.parameters(placing), ", ".join(passed)))


def add_optimizer(optimizer: Signature, group: str, group_fields: list[Argument]) -> None:
    name = optimizer.name
    values = {each.name: by_name(each) for each in optimizer.options}
    made = f"{group}{{{', '.join(values.get(each.name, each.name) for each in group_fields)}}}"
    parts["add_group"].append(f'  if (kind == "{name}") return with_group<optim::{name}>(optimizer, {made});')
    defaults = ", ".join(f'"{option}": {option}' for option in values)
    parameters = "params: Params, " + replace(optimizer, plain=[]).parameters()
    parts["optim_names"].append(f'    "{name}",')
    parts["optim"].append(
        python_class(optimizer, "Optimizer", f'    _kind = "{name}"\n', parameters, f"params, {{{defaults}}}")
    )


def python_class(made: Signature, base: str, attributes: str, parameters: str, passed: str) -> str:
    constructor = f"def __init__({f'self, {parameters}'.rstrip(', ')}) -> None:\n    super().__init__({passed})"
    sections = [made.docstring(), attributes.rstrip(), textwrap.indent(constructor, "    ")]
    return f"\n\nclass {made.name}({base}):\n" + "\n\n".join(filter(None, sections))


def add_class(api: Api, space: str, space_doc: str, name: str) -> None:
    lineage = [api.types[f"{space}::{name}"]]
    while base := re.search(r" : public (\w+)", lineage[-1].head):
        lineage.append(api.types[f"{space}::{base[1]}"])
    root = lineage.pop().head
    members = [member for each in lineage for member in declarations(each.body or [], is_public=False)]
    heads = [member.head for member in members if re.match(rf"(explicit )?{name}\(", member.head)]
    if not heads and any(each.head.endswith(f": public {name}") for each in api.types.values()):
        return  # it is only a base
    doc = " ".join(each.doc for each in reversed(lineage) if each is lineage[0] or root == "class Module")
    if root == "class Module" and not is_written_in_nn(name):
        add_layer(api.signature(space, name, heads[0] if heads else "()", doc, space_doc), members)
    elif root == "class Optimizer" and name not in defined_in(PACKAGE / "optim/_lbfgs.py"):
        if not (group := re.search(r"std::vector<(\w+)>& groups", " ".join(heads))):
            raise Unsupported("an optimizer needs a constructor that takes `groups`")
        struct = api.full_name(space, group[1])
        add_optimizer(api.signature(space, name, heads[0], doc, space_doc), struct, api.fields(struct))


def add_declarations(api: Api) -> None:
    latest: dict[tuple[str, str], tuple[str, Declaration]] = {}  # of overloads, the last
    for space, space_doc, each in api.declared:
        if match := re.match(r"(?:class|(?:inline )?[\w:<>, ]+) (\w+)(?:\(| : public )", each.head):
            latest[space, match[1]] = (space_doc, each)
    for (space, name), (space_doc, each) in latest.items():
        result = each.head.removeprefix("inline ").partition(f" {name}")[0]
        try:
            if result == "class":
                add_class(api, space, space_doc, name)
            elif result.startswith("template") or is_written_in_nn(name):
                continue
            elif result in RESULTS:
                add_function(space, result, api.signature(space, name, each.head, each.doc, space_doc))
            elif "Tensor" in each.head:
                raise Unsupported(f"its result {result} has no Python form")
        except Unsupported as fault:
            sys.exit(f"{Path(__file__).name}: cannot bind `{each.head}`: {fault}")


def write(path: Path, template: str) -> None:
    """Leaves a file alone that would not change, so that a new comment does not compile the extension again."""
    text = re.sub(r"\$(\w+)", lambda match: "\n".join(parts[match[1]]), template) + "\n"
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the folder for the package's files")
    parser.add_argument("source", type=Path, help="the C++ file to write")
    given = parser.parse_args()
    for path in sorted(PACKAGE.glob("_ops/*.py")):
        parts["imports"] += [f"from .{path.stem} import {name}" for name in defined_in(path)]
        parts["op_names"] += [f'    "{name}",' for name in defined_in(path)]
    add_declarations(Api([path for pattern in HEADERS for path in sorted(ROOT.glob(pattern))]))
    for name, template in FILES.items():
        write(given.package / name, f"# {NOTICE}\n\n{template}")
    write(given.source, f"// {NOTICE}\n\n{SOURCE}")


if __name__ == "__main__":
    main()
