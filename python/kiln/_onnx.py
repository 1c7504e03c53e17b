"""export_onnx, for Python functions and modules."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from . import _kiln
from ._arguments import Path, encoded
from ._tensor import Tensor
from .nn import Module


def has_onnx() -> bool:
    """Whether this build of kiln can export, which needs ONNX's definitions and protobuf-c when it is built."""
    return _kiln.has_onnx()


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
        with _members_kept(owner):
            return _tensors_within(model(*_with_tensors(arguments, iter(stand_ins))))

    options, mirror = _kiln.OnnxOptions(), owner._mirror()
    options.input_names = [input_names] if isinstance(input_names, str) else list(input_names)
    options.output_names = [output_names] if isinstance(output_names, str) else list(output_names)
    options.dynamic_axes = {
        port: dict(dims) if isinstance(dims, Mapping) else {dim: f"{port}_size_{dim}" for dim in dims}
        for port, dims in (dynamic_axes or {}).items()
    }
    options.dynamic_batch, options.ranges, options.module = dynamic_batch, dict(ranges or {}), mirror
    modes = [(each, each.training) for each in owner.modules()]
    try:
        owner.eval()
        _kiln.export_onnx(trace, _tensors_within(arguments), encoded(path), options)
    finally:
        for each, mode in modes:
            each.training = mode


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return []


def _tensors_within(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for part in _parts_of(value) for x in _tensors_within(part)]


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    """The same value, with the next of `tensors` in the place of each of its own."""
    if isinstance(value, Tensor):
        return next(tensors)
    if not _tensors_within(value):
        return value
    parts = [_with_tensors(part, tensors) for part in _parts_of(value)]
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(parts)
    if isinstance(value, dict):
        return dict(zip(value, parts, strict=True))
    names = [field.name for field in dataclasses.fields(value)]
    return dataclasses.replace(value, **dict(zip(names, parts, strict=True)))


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
                kept = set(map(id, _tensors_within(now.get(name))))
                lost = [x for x in _tensors_within(contents.get(name, old)) if id(x) not in kept]
                replaced += [(f"{path}.{name}".lstrip("."), x) for x in lost]
                setattr(module, name, old)
                if name in contents:
                    old.clear()
                    (old.extend if isinstance(old, list) else old.update)(contents[name])
    for name, tensor in replaced:
        _kiln.note_replaced(name, tensor)
