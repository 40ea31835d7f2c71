"""All that one run of the audit found."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .distances import DistanceReport
from .files import write_audit
from .report import AuditReport


@dataclass(frozen=True)
class Findings:
    reports: list[AuditReport]  # One for each budget.
    distances: DistanceReport | None = None

    @property
    def every_report(self) -> list[AuditReport | DistanceReport]:
        return [self.distances, *self.reports] if self.distances else [*self.reports]

    def with_fields(self, **fields: Any) -> "Findings":
        reports = [replace(report, **fields) for report in self.reports]
        return Findings(reports, self.distances and replace(self.distances, **fields))

    def save(self, folder: Path, overwrite: bool = False) -> Path | None:
        """Return where the audit that was in `folder` is now kept, if there was one."""
        parts = [report._part() for report in self.reports]
        distances = self.distances._part() if self.distances else None
        return write_audit(folder, self.every_report[0]._provenance, parts, distances, overwrite)

    def __str__(self) -> str:
        distances = self.distances
        if distances and self.reports:  # Those have its warnings too.
            distances = replace(distances, warnings=[])
        return "\n\n".join(map(str, Findings(self.reports, distances).every_report))
