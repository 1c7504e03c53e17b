"""Lists of tensors or of names, and states, as the extension takes them."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._tensor import Tensor


def names_in(names: str | Iterable[str]) -> list[str]:
    """A list of these names, or of this one, which `list` would cut into its letters."""
    return [names] if isinstance(names, str) else list(names)


def listed(tensors: Tensor | Iterable[Any]) -> list[Any]:
    """A list of these tensors, or of this one, which `list` would cut into its rows."""
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def checked_state(function: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy of `state`; a TypeError that names the entry unless it maps names to tensors."""
    if not isinstance(state, Mapping):
        raise TypeError(f"{function}: needs a mapping from names to tensors, but got {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise TypeError(f"{function}: needs names and kiln tensors, but the entry {name!r} is a {type(value)}")
    return dict(state)
