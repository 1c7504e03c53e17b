"""check_op and its report."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _kiln, _types
from ._gradcheck import Report
from ._registry import Arguments, Input, Op, arguments_of

_SKIPPED = ("device", "dtype", "values", "gradient", "second_gradient", "timing", "sample", "layout")


class Sample:
    """Small arguments for checking an op, as its call takes them: on the CPU, floating tensors in float64."""

    def __init__(self, /, *inputs: Input, **attrs: float) -> None:
        self.inputs, self.attrs = inputs, attrs


@dataclass(frozen=True, repr=False)
class CheckOpReport(Report):
    """What `check_op` or `check_function` found, what it checked, and what it could not."""

    class Finding(NamedTuple):
        """The first case that showed one kind of fault in one operand of one kernel."""

        fault: str
        """Such as "wrong_values", "unwritten_output" or "wrong_gradient"."""
        kernel: str
        device: _types.device | None
        dtype: _types.dtype | None
        sample: int
        message: str
        cases: int
        operand: str

    class CheckedKernel(NamedTuple):
        """What one kernel went through. With no verified cases, its maths was compared with nothing."""

        name: str
        device: _types.device
        dtypes: list[_types.dtype]
        cases: int
        verified_cases: int
        replays: int
        reference: str

    class Skipped(NamedTuple):
        """Something that was not checked."""

        what: str
        """A "device", "dtype", "values", "gradient", "second_gradient", "timing", "sample" or "layout"."""
        reason: str

    class Timing(NamedTuple):
        """One kernel's time on a timed sample, and the least that the device's bandwidth and arithmetic allow."""

        kernel: str
        device: _types.device
        sample: int
        inputs: str
        microseconds: float
        floor_microseconds: float

    findings: list[Finding]
    kernels: list[CheckedKernel]
    skipped: list[Skipped]
    timings: list[Timing]
    op: str
    samples: int
    empty_samples: int
    view_cases: int
    gradient_entries: int
    second_gradient_entries: int
    gradient_cases: int
    harder_samples: int
    cases: int
    notes: list[str]
    """What is worth knowing and is no fault, such as rounding noise."""

    def has(self, fault: str) -> bool:
        """Whether there is a finding of this kind."""
        return any(finding.fault == fault for finding in self.findings)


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
    return report_from(_kiln.check_op(name, given, timed, options))


def report_from(report: tuple[Any, ...]) -> CheckOpReport:
    findings, kernels, skipped, timings, ok, text, *rest = report
    return CheckOpReport(
        ok,
        text,
        [CheckOpReport.Finding(*fields) for fields in findings],
        [CheckOpReport.CheckedKernel(*fields) for fields in kernels],
        [CheckOpReport.Skipped(_SKIPPED[what], reason) for what, reason in skipped],
        [CheckOpReport.Timing(*fields) for fields in timings],
        *rest,
    )


def _arguments_of_each(op: str, samples: Iterable[Sample] | None) -> list[Arguments] | None:
    return None if samples is None else [arguments_of(op, sample.inputs, sample.attrs) for sample in samples]
