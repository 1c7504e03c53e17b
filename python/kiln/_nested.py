"""Values that hold others: tuples, lists, mappings and dataclasses, to any depth."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ._tensor import Tensor


def _parts_of(value: Any) -> Mapping[Any, Any] | None:
    """By their places, keys or names. None for any other value."""
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The innermost values, with names such as "xs[0]"."""
    if (parts := _parts_of(value)) is None:
        yield name, value
    else:
        for key, part in parts.items():
            yield from leaves(part, f"{name}[{key!r}]")


def tensors_in(value: Any, kind: type = Tensor) -> list[Any]:
    """Those that are tensors, or of another kind."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, kind)]


def with_leaves(value: Any, new: Iterator[Any]) -> Any:
    """The same value, with the next of `new` in the place of each innermost one. What has not changed is not copied."""
    if (old := _parts_of(value)) is None:
        return next(new)
    parts = {key: with_leaves(part, new) for key, part in old.items()}
    if all(parts[key] is part for key, part in old.items()):
        return value
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(parts.values())
    return parts if isinstance(value, Mapping) else dataclasses.replace(value, **parts)
