"""Turns a preprocessed CUDA program into C++ for the simulator. Every line keeps its number.

    __global__ void add(float* x) { BODY }    void add(float* x) { hold(..., [=]() mutable { BODY }); }
    add<<<blocks, threads>>>(x)               add(x), launch_held(blocks, threads)
    extern __shared__ float tile[];           float (&tile)[] = the simulator's dynamic shared memory;
    __device__ int count;                     int count; and a call that makes it known

So the C++ compiler still picks among overloads, deduces template arguments and converts the launch's arguments.
include/cuda_runtime_api.h declares `hold` and `launch_held`.
"""

import re
from collections.abc import Iterator

# Directives, strings, numbers (which may hold a ') and characters: nothing inside them is code.
OPAQUE = r"""^\#.*|R"(?P<fence>\w*)\((?s:.*?)\)(?P=fence)"|"(?:\\.|[^"\\\n])*"|\b\d[\w'.]*|'(?:\\.|[^'\\\n])+'"""
KEYWORDS = r"\b__(?:global|device|constant|managed|shared)__\b|<<\s*<"
LANDMARK = re.compile(rf"{OPAQUE}|\boperator\s*<<|(?P<keyword>{KEYWORDS})", re.MULTILINE)
TOKEN = re.compile(rf"{OPAQUE}|\w+|\S", re.MULTILINE)
LINE_BREAK = re.compile(r"\n(?:#.*)?")
LAUNCH_END = re.compile(r">\s*>\s*>(?=(?:\s|^#.*)*\()", re.MULTILINE)
STORAGE = re.compile(r"\b(?:extern|static)\b")
ALIGNMENT = re.compile(r"__attribute__\s*\(\(aligned\(.*?\)\)\)(?!\))|alignas\s*\(.*?\)(?!\))")

SPACED = "__attribute__((aligned(::simulator::shared_spacing)))"

Edit = tuple[int, int, str]  # replaces the text between two places
Token = re.Match[str]


class TranslationError(Exception):
    """CUDA's own syntax is used wrongly."""


def tokens(text: str, start: int) -> Iterator[Token]:
    """Give the tokens from `start` on, of each pair of brackets only the two ends."""
    depth = 0
    for token in TOKEN.finditer(text, start):
        depth -= token[0] in (")", "]", "}")
        if depth < 0:
            return
        if depth == 0 and not token[0].startswith("#"):
            yield token
        depth += token[0] in ("(", "[", "{")


def error_at(text: str, place: int, message: str) -> TranslationError:
    """Name the line of the source that a place in the text came from."""
    marker = list(re.finditer(r'^# (\d+) "(.*)".*\n', text[:place], re.MULTILINE))[-1]
    line = int(marker[1]) + text.count("\n", marker.end(), place)
    return TranslationError(f"{marker[2]}:{line}: {message}")


def first_of(text: str, start: int, *wanted: str) -> Token:
    """Find the first of these tokens."""
    for token in tokens(text, start):
        if token[0] in wanted:
            return token
    raise error_at(text, start, f"expected {' or '.join(wanted)} after this")


def launch(text: str, opening: Token) -> list[Edit]:
    """Move what stands between <<< and >>> behind the arguments."""
    for token in tokens(text, opening.end()):
        if token[0] == ";":
            break
        if closing := LAUNCH_END.match(text, token.start()):
            shape = LINE_BREAK.sub(" ", text[opening.end() : closing.start()])
            breaks = "".join(LINE_BREAK.findall(text, opening.start(), closing.end()))
            end = first_of(text, closing.end(), ")").end()
            return [(opening.start(), closing.end(), breaks), (end, end, f", ::simulator::launch_held({shape})")]
    raise error_at(text, opening.start(), "a launch is written kernel<<<blocks, threads>>>(arguments)")


def kernel(text: str, keyword: Token) -> list[Edit]:
    """Make a kernel's body a lambda, which the launch gives to each thread."""
    edits = [(*keyword.span(), "")]
    if (opening := first_of(text, keyword.end(), "{", ";"))[0] == "{":
        closing = first_of(text, opening.start(), "}")
        edits.append((*opening.span(), "{ ::simulator::hold(__func__, __PRETTY_FUNCTION__, [=]() mutable {"))
        edits.append((*closing.span(), "}); }"))
    return edits


def shared(text: str, keyword: Token) -> list[Edit]:
    """Make a shared variable static, since blocks run one at a time, or name the dynamic shared memory."""
    start = keyword.start()
    if before := re.search(
        r"\b(?:extern|static)\s+(?:volatile\s+|__attribute__.*)?$", text[max(start - 80, 0) : start]
    ):
        start -= len(before[0])
    end = first_of(text, keyword.end(), ";").start()
    declaration = text[start:end].replace("__shared__", "")
    bare = ALIGNMENT.sub("", STORAGE.sub("", declaration))
    if not re.search(r"\bextern\b", declaration):
        return [(start, end, f"{SPACED} static {bare}")]
    if not (array := re.search(r"(\w+)\s*\[\s*\]", bare)):
        raise error_at(text, start, "dynamic shared memory is written extern __shared__ float name[]")
    reference = f"{bare[: array.start()]}(&{array[1]})[]{bare[array.end() :]}"
    return [(start, end, f"{reference} = reinterpret_cast<decltype({array[1]})>(::simulator::dynamic_shared_memory)")]


def function(text: str, name: str, parameters: Token) -> str:
    """Give a device function's attribute. include/cuda_runtime.h says why it is inlined, if it can be."""
    opening = first_of(text, parameters.start(), "{", ";")
    if opening[0] == ";":
        return ""
    body = text[opening.start() : first_of(text, opening.start(), "}").end()]
    may_recur = name != "operator" and re.search(rf"\b{re.escape(name)}\s*\(", body)
    return "" if may_recur else "__attribute__((always_inline))"


def function_or_variables(text: str, keyword: Token) -> list[Edit]:
    """Translate __device__, __constant__ or __managed__."""
    names: list[str] = []
    previous, is_initialiser, angles = "", False, 0
    for token in tokens(text, keyword.end()):
        word = token[0]
        if not previous and word in ("(", "{"):  # a lambda
            return [(*keyword.span(), "")]
        if not is_initialiser and angles == 0:
            if word == "operator":
                return [(*keyword.span(), function(text, word, token))]
            if word == "(" and previous not in ("__attribute__", "alignas", "decltype"):
                return [(*keyword.span(), function(text, previous, token))]
            if word in ("[", "=", "{", ",", ";") and previous.isidentifier():
                names.append(previous)
        if word == ";":
            space = "::simulator::Space::" + ("constant" if keyword[0] == "__constant__" else "variable")
            calls = "".join(
                f'::simulator::add_variable("{name}", &{name}, sizeof({name}), {space}) && ' for name in names
            )
            note = f"; [[maybe_unused]] static const bool simulator_variables_{keyword.start()} = {calls}true"
            return [(*keyword.span(), SPACED), (token.start(), token.start(), note)]
        angles += 0 if is_initialiser else (word == "<") - (word == ">")
        is_initialiser = word == "=" or (is_initialiser and word != ",")
        previous = word
    raise error_at(text, keyword.start(), f"expected a function or a variable after {keyword[0]}")


def translate(text: str) -> str:
    """Give the C++ for a preprocessed program."""
    rules = {"__global__": kernel, "__shared__": shared}
    edits: list[Edit] = []
    for landmark in LANDMARK.finditer(text):
        if keyword := landmark["keyword"]:
            rule = launch if keyword.startswith("<") else rules.get(keyword, function_or_variables)
            edits += rule(text, landmark)
    pieces, done = [], 0
    for start, end, replacement in sorted(edits):
        pieces += [text[done:start], replacement]
        done = end
    return "".join([*pieces, text[done:]])
