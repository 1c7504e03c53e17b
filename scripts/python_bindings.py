"""Writes the part of the Python package that follows from the public headers: ops, layers, optimizers, reports.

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

import python_listed as listed
from headers import ROOT, Declaration, declarations
from python_structs import HEAD, Struct, annotation_of, bound_class
from signatures import Api, Argument, Signature, Unsupported

PACKAGE = ROOT / "python/kiln"
HEADERS = [
    "core/include/kiln/tensor.h",
    "ops/include/kiln/ops/*.h",
    "nn/include/kiln/nn/*.h",
    "nn/include/kiln/optim/*.h",
]
# These ops take a `dtype` in Python, to which their input and their result are cast.
TAKE_A_DTYPE = ("cumprod", "cumsum", "log_softmax", "mean", "prod", "softmax", "sum")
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
    + """
from dataclasses import dataclass
from typing import NamedTuple

from .. import _types
from .._reports import Report, ReportOfFindings
from .._types import Path, encoded
from .factory import _cast, _leaf, _shape
$imports

__all__ = [
$op_names
]
$classes
$functions""",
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

from . import _types
from ._kiln import Schedule
from ._ops.functions import MemoryStats, RandomState
from ._tensor import Tensor
from ._types import DeviceLike, DTypeLike, Ints

$stubs""",
}

SOURCE = """#include "generated.h"

namespace kiln::python {

$structs

}  // namespace kiln::python

void kiln::python::bind_generated(py::module_& module) {
  using optim::Optimizer, optim::Schedule;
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


def by_name(argument: Argument) -> str:
    """The C++ that takes an argument out of the `Options`."""
    kind, conversion = argument.received
    return conversion.replace("@", f'o.get<{kind}>("{argument.name}")')


def forms_of(result: str) -> tuple[str, str, str]:
    return RESULTS.get(result, (annotation_of(result), annotation_of(result), "{}"))


def add_binding(space: str, result: str, function: Signature) -> None:
    body = function.as_lambda(space, "to_list({})" if result == "ValuesAndIndices" else "{}")
    define = "define(module, " if function.arguments or result == "void" else "module.def("  # a query keeps the GIL
    parts["bindings"].append(f'  {define}"{function.name}", {body});')
    parts["stubs"].append(function.stub(forms_of(result)[0]))


def wrapper(result: str, function: Signature) -> str:
    _, annotation, conversion = forms_of(result)
    values = ["encoded(path)" if each.name == "path" else each.keyword for each in function.arguments]
    parameters = function.parameters()
    if function.struct in ("kiln::TensorOptions", "kiln::LikeOptions"):  # a factory
        parameters = replace(function, keyword_only="dtype").parameters(["requires_grad: bool = False"])
        conversion = "_leaf({}, requires_grad)"
        if [each.type for each in function.plain] == ["Shape"]:
            parameters = "*sizes: Ints, size: Ints | None = None," + parameters.partition("*,")[2]
            values[0] = "_shape(sizes, size)"
    if function.name in TAKE_A_DTYPE:
        parameters = function.parameters(["dtype: DTypeLike | None = None"])
        values[0], conversion = "_cast(input, dtype)", "_cast({}, dtype)"
    body = "return " * (result != "void") + conversion.format(f"_kiln.{function.name}({', '.join(values)})")
    return f"\n\ndef {function.name}({parameters}) -> {annotation}:\n{function.docstring()}\n    {body}"


def add_function(space: str, result: str, function: Signature) -> None:
    add_binding(space, result, function)
    if (module := space.rpartition("::")[2]) in ("optim", "init"):
        parts[f"{module}_names"].append(f'    "{function.name}",')
        parts[module].append(wrapper(result, function))
        return
    if (row := f'    "{function.name}",') not in parts["op_names"]:
        parts["op_names"].append(row)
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


def add_listed(api: Api) -> None:
    functions = {match[2]: (space, match[1], d) for space, _, d in api.declared if (match := HEAD.match(d.head))}
    for name in [*listed.TOP_LEVEL, *listed.FOR_IO, *listed.ONLY_BOUND]:
        space, result, each = functions[name]
        function = api.signature(space, name, each.head, each.doc, "")
        add_binding(space, result, function)
        if name not in listed.ONLY_BOUND:
            parts["functions"].append(wrapper(result, function))
    parts["op_names"] += [f'    "{name}",' for name in [*listed.TOP_LEVEL, *listed.RESULTS]]
    for name, methods in listed.CLASSES.items():
        binding, stub = bound_class(api, name, methods.split())
        parts["bindings"].append(binding)
        parts["stubs"].append(stub)
    for name, base in listed.RESULTS.items():
        struct = Struct(api.types[f"kiln::{name}"])
        made = struct.to_python("value", () if base == "NamedTuple" else ("value.ok()", "value.text()"))
        parts["classes"].append("\n\n" + struct.python_class(base))
        parts["structs"].append(f"template <>\npy::object to_python(const {name}& value) {{\n  return {made};\n}}")
    parts["structs"] += [Struct(api.types[f"kiln::{name}"]).option_reader(name) for name in listed.OPTIONS]


def api_of(patterns: list[str]) -> Api:
    return Api([path for pattern in patterns for path in sorted(ROOT.glob(pattern))])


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
    add_declarations(api_of(HEADERS))
    add_listed(api_of(listed.HEADERS))
    for name, template in FILES.items():
        write(given.package / name, f"# {NOTICE}\n\n{template}")
    write(given.source, f"// {NOTICE}\n\n{SOURCE}")


if __name__ == "__main__":
    main()
