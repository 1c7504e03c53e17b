"""Derivatives of functions. They are in `kiln` itself too."""

from .._derivatives import hessian, jacobian, jvp, vjp

__all__ = ["hessian", "jacobian", "jvp", "vjp"]
