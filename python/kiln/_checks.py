"""check_op and check_function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from . import _kiln, _types
from ._ops.functions import CheckOpReport
from ._registry import Arguments, Input, Op, arguments_of
from ._subject import subject_of

CheckFunctionReport = CheckOpReport


class Sample:
    """Small arguments for checking an op, as its call takes them: on the CPU, floating tensors in float64."""

    def __init__(self, /, *inputs: Input, **attrs: float) -> None:
        self.inputs, self.attrs = inputs, attrs


def check_op(
    op: Op | str,
    *,
    device: _types.DeviceLike | None = None,
    kernel: str = "",
    dtypes: Sequence[_types.DTypeLike] = (),
    samples: Iterable[Sample] | None = None,
    timed_samples: Iterable[Sample] | None = None,
    gradient_order: int = 2,
    tolerance_scale: float = 1,
    seed: int = 0,
    harder_samples: bool = True,
    huge_sample: bool = False,
) -> CheckOpReport:
    """Checks each kernel of an op against its reference, in odd layouts and guarded memory, and then its gradients.

    By default on the CPU and the first GPU, in all floating dtypes, on the op's own samples. With `kernel`, only the
    kernels of that name, and no gradients. Each kernel is timed on `timed_samples`, in the dtypes that they have.
    It derives `harder_samples`, and with `huge_sample` one of more than 2**31 elements. What the op does wrong is
    reported; only bad options raise.
    """
    name = op.name if isinstance(op, Op) else op
    options: dict[str, Any] = {"device": device, "kernel": kernel, "dtypes": dtypes, "gradient_order": gradient_order}
    options |= {"tolerance_scale": tolerance_scale, "seed": seed}
    options |= {"harder_samples": harder_samples, "huge_sample": huge_sample}
    given, timed = _arguments_of_each(name, samples), _arguments_of_each(name, timed_samples)
    return _kiln.check_op(name, given, timed, options)


def _arguments_of_each(op: str, samples: Iterable[Sample] | None) -> list[Arguments] | None:
    return None if samples is None else [arguments_of(op, sample.inputs, sample.attrs) for sample in samples]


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
        return _kiln.check_function(*subject.arguments(reference), options)
