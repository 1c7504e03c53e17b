"""What the reports of the checks share. The build writes their classes, from their structs."""

from dataclasses import dataclass
from typing import Any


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


class ReportOfFindings(Report):
    findings: list[Any]

    def has(self, fault: str) -> bool:
        """Whether there is a finding of this kind."""
        return any(finding.fault == fault for finding in self.findings)
