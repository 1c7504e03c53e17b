"""gradcheck and its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _kiln, _types
from ._subject import subject_of

# Past this many elements, PyTorch's tensors are checked by random projections, unless `fast_mode` says otherwise.
_MOST_ELEMENTS_IN_FULL = 1024


@dataclass(frozen=True, repr=False)
class Report:
    """What a check found. It is true if the check passed, and prints as text."""

    ok: bool
    """Whether something was checked, and all of it was right."""
    text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class GradcheckReport(Report):
    """What `gradcheck` or `gradgradcheck` found."""

    @dataclass(frozen=True)
    class Entry:
        """One derivative: of an output's element, by an input's. What does not apply is -1, empty or None."""

        input: int
        """Counts the inputs, then the module's parameters, then the upstream gradients of `gradgradcheck`."""
        input_name: str
        input_index: tuple[int, ...]
        output: int
        output_name: str
        output_index: tuple[int, ...] | None
        analytic: float
        numeric: float

    @dataclass(frozen=True)
    class Mismatch(Entry):
        """The worst entry of one fault, between one input and one output."""

        fault: str
        """Such as "wrong_gradient", "not_finite" or "backward_threw"."""
        diagnosis: str
        """The pattern, such as "constant_factor", "sign_flipped" or "zero", or else "none"."""
        factor: float
        wrong_entries: int
        message: str

    @dataclass(frozen=True)
    class Kink(Entry):
        """A place where the function has no derivative, with the slopes on either side. It is not checked."""

        left: float
        right: float

    @dataclass(frozen=True)
    class Culprit:
        """An op on the function's tape that fails a check of its own."""

        op: str
        module: str
        """The dotted name of the module that called it, or empty."""
        message: str

    mismatches: list[Mismatch]
    kinks: list[Kink]
    """The first few."""
    kink_count: int
    checked_entries: int
    unresolved_entries: int
    """Skipped, because rounding drowns their differences at every step."""
    order: int
    fast_mode: bool
    method: str
    """What the differences were taken of: "f64", "widened", "reference" or "low_precision"."""
    dtype: _types.dtype
    eps: float
    atol: float
    rtol: float
    notes: list[str]
    culprits: list[Culprit]
    """What is to blame for the mismatches, in the order of the forward pass."""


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
            options |= {"fast_mode": fast_mode, "precision": subject.dtype(precision), "is_foreign": subject.is_foreign}
            options |= {"input_names": subject.names, "output_names": output_names}
            mismatches, kinks, ok, text, *rest = _kiln.gradcheck(self._order, *subject.arguments(reference), options)
        found = [GradcheckReport.Mismatch(*fields) for fields in mismatches]
        rest[-1] = [GradcheckReport.Culprit(*fields) for fields in rest[-1]]
        return GradcheckReport(ok, text, found, [GradcheckReport.Kink(*fields) for fields in kinks], *rest)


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
