"""Writes docs/api.md from the declarations and doc comments of the public headers, or with --check compares it.

A declaration that no comment covers is an error, unless its class's comment serves: for fields, constructors and
operators.
"""

import argparse
import difflib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from headers import ROOT, Declaration, declarations, namespaces, take_until

PAGE = ROOT / "docs/api.md"
# The page's parts, by the folder that holds their headers. Any other folder follows, under its own name.
PARTS = {
    "core": "Tensors and devices",
    "autograd": "Gradients",
    "ops": "Ops",
    "nn": "Modules and training",
    "distributed": "Data-parallel training",
    "io": "Files and other libraries",
    "exporter": "Exporting",
    "compiler": "Compiled steps",
    "check": "Checking",
    "inspect": "Debugging",
}
KERNEL_PART = "Writing ops"  # all that lies in kiln/kernel/

INTRODUCTION = f"""# API reference

<!-- Written by scripts/api_reference.py from the headers. Edit those, and run it. -->

Each entry has the first sentence of its doc comment; its header has the rest, and explains each option. Signatures
leave out `std::`, the `const&` of arguments, and template parameters that are deduced. A bare name has the signature
before it. Names are in namespace `kiln`, unless a heading gives another. What is in a `detail` namespace or folder is
not for users.

`<kiln/kiln.h>` includes the headers of all parts but the last, and `<kiln/kernel.h>` those of "{KERNEL_PART}", the CUDA
ones only under nvcc. Neither includes one that is marked *separate*.
"""

TYPE = re.compile(r"(class|struct|enum class) \w+")
# What a reader takes for granted: destructors, copies and moves, overrides, inherited constructors, and so on.
ROUTINE = re.compile(
    r"~|= delete|\boverride\b|^friend (?!.*operator)|operator=\(|^(\w+)\(\1&&|^static_assert|^using \w+::"
)


@dataclass
class Entry:
    """Declarations that share a doc comment."""

    signatures: list[str]
    doc: str
    members: list["Entry"] = field(default_factory=list)


def without_template(head: str) -> str:
    """Puts the template parameters that a caller must give after the name, and drops the others."""
    if not head.startswith("template <"):
        return head
    characters = iter(head.removeprefix("template <"))
    parameters = "".join(take_until(">", "<", characters))
    head = "".join(characters).strip()
    if "is_same_v<T, Tensor>" in parameters:  # a template only so that braces mean a list
        return head.replace("const T&", "Tensor")
    names = re.findall(r"(?:^|, )[\w.]+ (\w+)", parameters.split(", class = ")[0])
    arguments = "" if TYPE.match(head) or is_field(head) else head.partition("(")[2]
    given = [name for name in names if not re.search(rf"\b{name}\b", arguments) and f"operator {name}" not in head]
    if not given or "operator()" in head:
        return head
    return re.sub(r"(?=\(| = | : |$)", f"<{', '.join(given)}>", head, count=1)


def signature(head: str) -> str:
    """A declaration without what a caller need not know."""
    head = re.sub(r"\[\[.*?\]\] |alignas\(.*\) |\b(inline|explicit|friend|public|KILN_HOST_DEVICE|__\w+__) ", "", head)
    head = re.sub(r"\b(std|kiln)::| : uint8_t| = default$| noexcept", "", without_template(head))
    head = re.sub(r"\)( const| : .*)$", ")", head).replace(" )", ")").replace("Options& options", "Options&")
    head = re.sub(r" = (.*detail::|conditional_t).*", "", head)
    name, bracket, arguments = head.partition("(")
    arguments = re.sub(r"\bconst ((?:[\w:]|<[^&]*>)+)&", r"\1", arguments)
    return (name.replace("constexpr ", "") if bracket else name) + bracket + arguments


def is_field(head: str) -> bool:
    return not re.search(r"\(|^using |^static ", re.sub(r"<.*>| = .*", "", head)) and not TYPE.search(head)


def type_entry(declaration: Declaration, body: list[str], faults: list[str]) -> Entry:
    """Enumerators and fields go on the type's own line, and its other members below."""
    title = signature(declaration.head)
    if title.startswith("enum"):
        names = [token for token in body if token.isidentifier()]
        return Entry([f"{title} {{{', '.join(names)}}}"], declaration.doc)
    inside = [] if title.endswith("Iterator") else declarations(body, is_public="struct " in title)
    fields = [d for d in inside if is_field(d.head)]
    if fields:
        title += f" {{{'; '.join(signature(d.head).removesuffix(' = {}') for d in fields)}}}"
    return Entry([title], declaration.doc, entries([d for d in inside if d not in fields], faults, in_class=True))


def entries(found: list[Declaration], faults: list[str], in_class: bool = False) -> list[Entry]:
    result: list[Entry] = []
    group: Entry | None = None
    for declaration in found:
        text = signature(declaration.head)
        is_type = TYPE.match(text) is not None
        if declaration.starts_group or is_type or "operator()" in text:
            group = None
        is_definition = re.search(r"\w::\w+\{\}$", text) and is_field(declaration.head)  # of a static member
        if ROUTINE.search(declaration.head) or is_definition or (is_type and declaration.body is None):
            continue
        if group is not None:
            group.signatures.append(text)
            continue
        if not declaration.doc and not (in_class and re.search(r"operator|^\w+\(", text)):
            faults.append(f"no doc comment covers `{text}`")
        if is_type and declaration.body is not None:
            result.append(type_entry(declaration, declaration.body, faults))
        else:
            group = Entry([text], declaration.doc)
            result.append(group)
    return result


def first_sentence(doc: str) -> str:
    """As Markdown, up to the first full stop that is not in code or an ellipsis."""
    doc = re.sub(r": ¶.*", ".", doc)
    match = re.match(r"(?:`[^`]*`|\.\.\.|[^`])*?(\.(?= |$)|$)", doc)
    return re.sub(r"`[^`]*`|([*<])", lambda part: "\\" + part[1] if part[1] else part[0], match[0] if match else doc)


def as_code(signatures: list[str]) -> str:
    """A signature that differs from an earlier one only in its name is given by that name."""
    seen, parts = set(), []
    for text in signatures:
        match = re.fullmatch(r"(.* )(\w+|operator[^\w(]+)(\(.+\))", text)
        form = (match[1], match[3]) if match else None
        parts.append(match[2] if match and form in seen else text)
        seen.add(form)
    return ", ".join(f"`{part}`" for part in dict.fromkeys(parts))


def lines_of(listed: list[Entry], indent: str = "") -> Iterator[str]:
    """Members with no comment of their own go on their class's line."""
    for entry in listed:
        doc = "" if re.match(r"Options of `\w+`\.", entry.doc) else first_sentence(entry.doc)
        plain = as_code([text for member in entry.members if not member.doc for text in member.signatures])
        yield f"{indent}- {as_code(entry.signatures)}" + f": {doc} {plain}".rstrip(": ")
        yield from lines_of([member for member in entry.members if member.doc], indent + "  ")


def included_by(name: str, headers: dict[str, Path]) -> set[str]:
    """This header, and those that it includes at any depth."""
    found, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += re.findall(r'^#include "(kiln/.*)"', headers[name].read_text(), re.MULTILINE)
    return found


def section(name: str, path: Path, is_separate: bool, faults: list[str]) -> str:
    """A header's part of the page, with a heading for each of its namespaces that declares something."""
    texts: dict[str, str] = {}
    for space, doc, body in namespaces(path):
        if space in texts:  # it is opened again for the GPU's variants
            continue
        own_faults: list[str] = []
        found = [d for d in declarations(body) if not d.head.startswith("namespace ")]
        lines = "\n".join(lines_of(entries(found, own_faults)))
        faults += [f"{path.relative_to(ROOT)}: {fault}" for fault in own_faults]
        heading = f"### [{name}](../{path.relative_to(ROOT)})"
        heading += (f", in `{space}`" if space != "kiln" else "") + (", *separate*" if is_separate else "")
        if lines:
            texts[space] = "\n\n".join(part for part in (heading, first_sentence(doc), lines) if part) + "\n"
    return "\n".join(texts.values())


def page(faults: list[str]) -> str:
    headers = {
        path.relative_to(folder).as_posix(): path
        for folder in sorted([ROOT / "include", *ROOT.glob("*/include")])
        for path in folder.glob("kiln/**/*.*h")
    }
    for_users, for_kernels = included_by("kiln/kiln.h", headers), included_by("kiln/kernel.h", headers)
    parts: dict[str, list[str]] = {title: [] for title in PARTS.values()}
    for name in sorted(headers, key=lambda name: (name != "kiln/tensor.h", name.count("/"), name)):
        layer = headers[name].relative_to(ROOT).parts[0]
        title = KERNEL_PART if "/kernel/" in name else PARTS.get(layer, layer.capitalize())
        is_separate = name not in (for_kernels if title == KERNEL_PART else for_users)
        if "/detail/" not in name and (text := section(name, headers[name], is_separate, faults)):
            parts.setdefault(title, []).append(text)
    titles = sorted(parts, key=lambda title: title == KERNEL_PART)
    contents = " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in titles)
    return "\n".join(
        [INTRODUCTION, contents + "\n", *(f"## {title}\n\n" + "\n".join(parts[title]) for title in titles)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the page is stale")
    only_check = parser.parse_args().check
    faults: list[str] = []
    text = page(faults)
    if not only_check:
        PAGE.write_text(text)
    elif (old := PAGE.read_text()) != text:
        faults += difflib.unified_diff(old.splitlines(), text.splitlines(), "page", "headers", n=0, lineterm="")
        faults.append("docs/api.md is stale. To rewrite it, run: python3 scripts/api_reference.py")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
