"""gradcheck and its report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _kiln, _types
from ._arguments import listed
from ._tensor import Tensor
from .nn import Module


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


class _Check:
    def __init__(self, order: int, name: str, doc: str) -> None:
        self._order, self.__name__, self.__doc__ = order, name, doc

    def __call__(
        self,
        func: Callable[..., Any],
        inputs: Tensor | Sequence[Any],
        *,
        eps: float | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        fast_mode: bool = False,
        nondet_tol: float = 0,
        reference: Callable[..., Any] | None = None,
        module: Module | None = None,
        precision: _types.DTypeLike | None = None,
        seed: int = 0,
    ) -> GradcheckReport:
        given = listed(inputs)
        if module is None:
            module = func if isinstance(func, Module) else Module()
        options = {"eps": eps, "atol": atol, "rtol": rtol, "fast_mode": fast_mode, "nondet_tol": nondet_tol}
        mismatches, kinks, ok, text, *rest = _kiln.gradcheck(
            self._order,
            self._on_lists(func, given, module),
            [value if isinstance(value, Tensor) else None for value in given],
            None if reference is None else self._on_lists(reference, given, module),
            module._mirror(),
            {**options, "precision": precision, "seed": seed},
        )
        found = [GradcheckReport.Mismatch(*fields) for fields in mismatches]
        return GradcheckReport(ok, text, found, [GradcheckReport.Kink(*fields) for fields in kinks], *rest)

    def _on_lists(
        self, function: Callable[..., Any], given: list[Any], module: Module
    ) -> Callable[[list[Tensor | None]], list[Tensor | None]]:
        """`function`, from a list of tensors to one. Arguments that are not tensors reach it as they were given."""
        buffers = [(owner, *entry) for owner in module.modules() for entry in owner._node.tensors(False).items()]

        def call(tensors: list[Tensor | None]) -> list[Tensor | None]:
            try:
                result = function(*(value if x is None else x for x, value in zip(tensors, given, strict=True)))
            finally:
                for owner, name, buffer in buffers:  # a forward may assign to them
                    setattr(owner, name, buffer)
            outputs = list(result) if isinstance(result, (tuple, list)) else [result]
            for output in outputs:
                if output is not None and not isinstance(output, Tensor):
                    raise TypeError(f"{self.__name__}: the function must return tensors, not {type(output).__name__}")
            return outputs

        return call


gradcheck = _Check(
    1,
    "gradcheck",
    """Compares the derivatives that the backward rules give with central differences, and returns a report.

    It checks the inputs that require a gradient, and the parameters of `func` if that is a module, or of `module`.
    Those, their gradients and the random sequence are left as found. An exception from `func` is passed on.

    A step or tolerance that is left out suits the dtype. `fast_mode` checks a few random projections, picked by `seed`.
    `nondet_tol` is by how much two runs may differ. `reference` is the same maths for float64 inputs, for a kernel that
    has none. `precision` is the coarsest dtype that `func` computes in, where its inputs and outputs do not show it.
    """,
)
gradgradcheck = _Check(2, "gradgradcheck", "As `gradcheck`, for second derivatives.")
