"""check_function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _kiln
from ._check_op import CheckOpReport, report_from
from ._subject import subject_of

CheckFunctionReport = CheckOpReport


def check_function(
    function: Callable[..., Any],
    inputs: Any,
    *,
    reference: Callable[..., Any] | None = None,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    mutates_args: Iterable[int | str] = (),
    module: Any = None,
    harder_samples: bool = True,
    fixed_sizes: Iterable[int] = (),
    huge_sample: bool = False,
    gradient_order: int = 1,
    tolerance_scale: float = 1,
    deterministic: bool = False,
    seed: int = 0,
) -> CheckFunctionReport:
    """Checks a function of kiln's tensors or of PyTorch's, and returns a report that is true if all was well.

    It runs in guarded and poisoned memory, twice, on strided, offset and expanded operands, and on `harder_samples`:
    tails, sizes of 1, long rows and, with a `reference`, infinities, NaN and large values. Those keep
    `fixed_sizes`, and any size that an integer argument gives. `huge_sample` adds one of more than 2**31 elements.
    Results are held to `reference`, the same maths for float64 inputs, and the gradients of the inputs that require
    one to finite differences. A check that could not have failed, as with empty or constant outputs, fails.

    `mutates_args` lists the inputs that the function is meant to write, by name or place. Rounding noise, as from
    atomic additions, is noted, and is a fault only with `deterministic`. Inputs, a module's tensors and the random
    sequence are left as found. An exception that the function raises at the given inputs is passed on.
    """
    with subject_of("check_function", function, inputs, module, input_names) as subject:
        options: dict[str, Any] = {"input_names": subject.names, "output_names": output_names, "seed": seed}
        options |= {"mutates_args": subject.places_of(mutates_args), "has_foreign_draws": subject.has_foreign_draws()}
        options |= {"harder_samples": harder_samples, "huge_sample": huge_sample, "deterministic": deterministic}
        options |= {"fixed_sizes": [*fixed_sizes, *subject.fixed_sizes()]}
        options |= {"gradient_order": gradient_order, "tolerance_scale": tolerance_scale}
        return report_from(_kiln.check_function(*subject.arguments(reference), options))
