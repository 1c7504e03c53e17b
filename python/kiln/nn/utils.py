"""Gradient clipping. It works in place, passes over parameters without a gradient, and does not wait for a GPU."""

from collections.abc import Iterable

from .. import _kiln
from .._arguments import listed
from .._tensor import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scales the gradients so that their norm, as one vector, is at most `max_norm`. Returns the norm that they had."""
    return _kiln.clip_grad_norm_(listed(parameters), max_norm, float(norm_type))


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamps the gradients' elements to [-clip_value, clip_value]."""
    _kiln.clip_grad_value_(listed(parameters), clip_value)
