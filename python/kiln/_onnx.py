"""export_onnx, for Python functions and modules."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import _kiln
from ._nested import leaves, tensors_in, with_leaves
from ._tensor import Tensor
from ._types import Path, encoded
from .nn import Module


def export_onnx(
    model: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    path: Path,
    *,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_batch: bool = True,
    ranges: Mapping[str, tuple[int, int]] | None = None,
    module: Module | None = None,
) -> None:
    """Writes a module or a function as an ONNX model, which other programs can run.

    `inputs` is an example tensor, or a tuple or list of the arguments. The tensors in them, also within tuples, lists
    and dicts, become the file's inputs, and those in the result its outputs, in order. Only their shapes, dtypes and
    devices count. The model is traced several times, at other sizes too, and no op runs. A module is traced in eval
    mode, and left as it was. For a function, `module` is the one that it calls, which then also names the weights.

    The first dimension of the first input is named "batch" and may vary, with that of each other input that has the
    same size, unless `dynamic_batch` is off. `dynamic_axes` names more, as in `{"input": {1: "length"}}`; an empty name
    keeps a dimension fixed. `ranges` has the least and the greatest size of a name, for a model that does other work
    outside them.

    An op that ONNX cannot express, or work that cannot follow a dynamic size, is an error that names it.
    """
    if not callable(model):
        raise TypeError(f"export_onnx: needs a module or a function but got {type(model).__name__}")
    arguments = list(inputs) if isinstance(inputs, (tuple, list)) else [inputs]
    for argument in arguments:
        if not isinstance(argument, Tensor) and hasattr(argument, "__dlpack__"):
            raise TypeError(f"export_onnx: the inputs must be kiln tensors, but one is a {type(argument)}")
    owner = next((m for m in (model, module, getattr(model, "__self__", None)) if isinstance(m, Module)), Module())

    def trace(stand_ins: list[Tensor]) -> list[Tensor]:
        rest = iter(stand_ins)
        values = (next(rest) if isinstance(leaf, Tensor) else leaf for _, leaf in leaves(arguments))
        with _members_kept(owner):
            return tensors_in(model(*with_leaves(arguments, values)))

    options: dict[str, Any] = {"input_names": input_names, "output_names": output_names, "ranges": dict(ranges or {})}
    options["dynamic_batch"] = dynamic_batch
    options["dynamic_axes"] = {
        port: dict(dims) if isinstance(dims, Mapping) else {dim: f"{port}_size_{dim}" for dim in dims}
        for port, dims in (dynamic_axes or {}).items()
    }
    modes = [(each, each.training) for each in owner.modules()]
    try:
        owner.eval()
        _kiln.export_onnx(trace, tensors_in(arguments), encoded(path), owner._mirror(), options)
    finally:
        for each, mode in modes:
            each.training = mode


def _members_of(module: Module) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if name not in ("_objects", "_modules")}
    return public | module._objects


@contextlib.contextmanager
def _members_kept(root: Module) -> Iterator[None]:
    """Puts back what a call changes in the modules, since the tensors that a trace makes have no values."""
    saved = []
    for path, module in root.named_modules():
        members = _members_of(module)
        contents = {name: value.copy() for name, value in members.items() if isinstance(value, (list, dict))}
        saved.append((path, module, members, contents))
    replaced: list[tuple[str, Tensor]] = []
    try:
        yield
    finally:
        for path, module, members, contents in saved:
            now = _members_of(module)
            for name in now.keys() - members.keys():
                delattr(module, name)
            for name, old in members.items():
                if name not in contents and now.get(name) is old:
                    continue
                kept = set(map(id, tensors_in(now.get(name))))
                lost = [x for x in tensors_in(contents.get(name, old)) if id(x) not in kept]
                replaced += [(f"{path}.{name}".lstrip("."), x) for x in lost]
                setattr(module, name, old)
                if name in contents:
                    old.clear()
                    (old.extend if isinstance(old, list) else old.update)(contents[name])
    for name, tensor in replaced:
        _kiln.note_replaced(name, tensor)
