"""gradcheck and gradgradcheck."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from . import _kiln
from ._ops.functions import GradcheckReport
from ._subject import subject_of

# Past this many elements, PyTorch's tensors are checked by random projections, unless `fast_mode` says otherwise.
_MOST_ELEMENTS_IN_FULL = 1024


class _Check:
    def __init__(self, order: int, name: str, doc: str) -> None:
        self._order, self.__name__, self.__doc__ = order, name, doc

    def __call__(
        self,
        func: Callable[..., Any],
        inputs: Any,
        *,
        eps: float | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        fast_mode: bool | None = None,
        nondet_tol: float | None = None,
        reference: Callable[..., Any] | None = None,
        module: Any = None,
        precision: Any = None,
        seed: int = 0,
        input_names: Sequence[str] = (),
        output_names: Sequence[str] = (),
    ) -> GradcheckReport:
        with subject_of(self.__name__, func, inputs, module, input_names) as subject:
            if fast_mode is None:
                fast_mode = subject.is_foreign and subject.tracked_elements() > _MOST_ELEMENTS_IN_FULL
            options: dict[str, Any] = {"eps": eps, "atol": atol, "rtol": rtol, "nondet_tol": nondet_tol, "seed": seed}
            options |= {"fast_mode": fast_mode, "precision": subject.dtype(precision)}
            options |= {"input_names": subject.names, "output_names": output_names}
            return _kiln.gradcheck(self._order, *subject.arguments(reference), subject.is_foreign, options)


gradcheck = _Check(
    1,
    "gradcheck",
    """Compares the derivatives that the backward rules give with central differences, and returns a report.

    The function and its tensors may be kiln's or PyTorch's. It checks the inputs that require a gradient, and the
    parameters of `func` if that is a module, or of `module`. Those, their gradients and the random sequence are left as
    found. An exception from `func` is passed on.

    A step or tolerance that is left out suits the dtype. `fast_mode` checks a few random projections, picked by `seed`;
    it is the default for PyTorch's tensors past 1024 elements. `nondet_tol` is by how much two runs may differ, by
    default by rounding. `reference` is the same maths for float64 inputs, for a kernel that has none. `precision` is
    the coarsest dtype that `func` computes in, where its inputs and outputs do not show it. The report names the
    inputs as `func` does, or by `input_names`.
    """,
)
gradgradcheck = _Check(2, "gradgradcheck", "As `gradcheck`, for second derivatives.")
