"""Gradients of one's own, and kiln's functions for gradients under the names that `torch.autograd` has for them."""

from .._gradcheck import gradcheck, gradgradcheck
from .._modes import grad
from . import function, functional
from .function import Function

__all__ = ["Function", "function", "functional", "grad", "gradcheck", "gradgradcheck"]
