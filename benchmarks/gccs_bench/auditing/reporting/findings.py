"""All that one run of the audit found, and reading a saved one."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...rendering import TextTable
from ...storage import Content
from .distances import DistanceReport
from .files import EXAMPLES, audit_files
from .records import AUDIT_RECORD, BudgetRecord, DistanceRecord, Provenance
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

    def files(self, folder: str = "", others: Sequence[TextTable] = ()) -> dict[str, Content]:
        """By their names from a command's output folder. `others` compare it with other models."""
        parts = [report._part() for report in self.every_report]
        files = audit_files(self.every_report[0].provenance, parts, others)
        return {PurePosixPath(folder, name).as_posix(): one for name, one in files.items()}

    def __str__(self) -> str:
        distances = self.distances
        if distances and self.reports:  # Those have its warnings and assumption too.
            distances = replace(distances, warnings=[], provenance=None)
        return "\n\n".join(map(str, Findings(self.reports, distances).every_report))


def load_audit(folder: str | os.PathLike[str]) -> list[AuditReport] | list[DistanceReport]:
    """The reports that `gccs audit --out` or `AuditReport.save` wrote, one for each eps.

    An audit of distances alone has no eps, and gives a list of its one `DistanceReport`.
    If `audit.json` was kept without `examples.safetensors`, `adversarial` is empty.
    """
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / AUDIT_RECORD.file
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved audit in {folder}: it has no {path.name}.")
    record, examples_file = AUDIT_RECORD.read(path), path.with_name(EXAMPLES)
    try:
        examples = safetensors.torch.load_file(examples_file) if examples_file.exists() else {}
    except SafetensorError as error:
        raise ValueError(f"{examples_file} is damaged ({error}).") from error
    provenance = Provenance(**{one.name: getattr(record, one.name) for one in fields(Provenance)})
    if record.distances and not record.reports:
        return [_distances(record.distances, examples.get("nearest", torch.zeros(0)), provenance)]
    return [
        _report(budget, examples.get(f"adversarial.{at}", torch.zeros(0)), provenance)
        for at, budget in enumerate(record.reports)
    ]


def _report(record: BudgetRecord, adversarial: Tensor, provenance: Provenance) -> AuditReport:
    return AuditReport(
        record.eps,
        record.norm,
        torch.tensor(record.correct),
        torch.tensor(record.survived),
        record.by_attack,
        adversarial,
        record.warnings,
        record.images_sha256,
        torch.tensor(record.labels),
        record.class_names,
        _tensor(record.targets),
        _predictions=_pair(record.predictions, torch.long),
        _sizes=_tensor(record.sizes),
        _chances=_pair(record.chances, torch.float64),
        provenance=provenance,
        survived_autoattack=_tensor(record.autoattack.survived if record.autoattack else None),
    )


def _distances(record: DistanceRecord, nearest: Tensor, provenance: Provenance) -> DistanceReport:
    clean, attacked = map(torch.tensor, record.predictions)
    return DistanceReport(
        record.norm,
        torch.tensor([math.inf if one is None else one for one in record.distances]),
        nearest,
        torch.tensor(record.correct),
        torch.tensor(record.labels),
        record.warnings,
        _tensor(record.targets),
        record.class_names,
        _predictions=(clean, attacked),
        provenance=provenance,
    )


def _tensor(values: list[Any] | None) -> Tensor | None:
    return None if values is None else torch.tensor(values)


def _pair(values: Sequence[list[Any]] | None, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    if values is None:
        return None
    return torch.tensor(values[0], dtype=dtype), torch.tensor(values[1], dtype=dtype)
