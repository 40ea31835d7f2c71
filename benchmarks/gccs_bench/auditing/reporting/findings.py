"""All the reports of one audit, and the files in which they are saved."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gccs_plugin import __version__

from ...rendering import TextTable
from ...storage import Content, Json, from_json, output_folder
from ..diagnosis.tally import copied_off
from .distances import DistanceReport
from .files import EXAMPLES, PAGE, RECORDS, TABLE, replace_audit
from .image_table import image_table
from .page import audit_page
from .records import AUDIT_RECORD, AuditRecord, Provenance
from .report import SEE_DISTANCES, AuditReport, Report

R = TypeVar("R", bound=Report)

_NEAREST = "nearest"  # The key of the examples at the smallest distances.


@dataclass(frozen=True)
class Findings:
    """Holds one report for each budget, and the smallest perturbations if they were sought."""

    reports: list[AuditReport]
    distances: DistanceReport | None = None

    @classmethod
    def of(cls, reports: Sequence[Report]) -> "Findings":
        """Sort reports of either kind into their places."""
        distances = next((report for report in reports if isinstance(report, DistanceReport)), None)
        return cls([report for report in reports if isinstance(report, AuditReport)], distances)

    @classmethod
    def read(cls, folder: str | os.PathLike[str], *, with_examples: bool = True) -> "Findings":
        """Read a saved audit from its folder, or from its audit.json."""
        path = Path(folder).expanduser()
        path = path if path.is_file() else path / AUDIT_RECORD.file
        if not path.is_file():
            raise FileNotFoundError(f"There is no saved audit in {folder}: it has no {path.name}.")
        record = AUDIT_RECORD.read(path)
        examples = _read_examples(path.with_name(EXAMPLES)) if with_examples else {}
        origin = Provenance(
            **{field.name: getattr(record, field.name) for field in fields(Provenance)}
        )

        def report(kind: type[R], stored: Json, key: str) -> R:
            rest = {"adversarial": examples.get(key, torch.zeros(0)), "provenance": origin}
            try:
                if theirs := stored.get("autoattack"):
                    rest["survived_autoattack"] = theirs["survived"]
                return from_json(kind, stored | rest)
            except (ValueError, LookupError, TypeError, RuntimeError) as error:
                raise ValueError(f"{path} is damaged, or is not an audit's record.") from error

        numbered = enumerate(record.reports)
        return cls(
            [report(AuditReport, stored, f"adversarial.{index}") for index, stored in numbered],
            report(DistanceReport, record.distances, _NEAREST) if record.distances else None,
        )

    @property
    def every_report(self) -> list[AuditReport | DistanceReport]:
        return [self.distances, *self.reports] if self.distances else [*self.reports]

    def with_fields(self, **fields: Any) -> "Findings":
        """Return a copy in which every report has these values."""
        return Findings.of([replace(report, **fields) for report in self.every_report])

    def page(self, others: Sequence[TextTable] = ()) -> bytes:
        """Return audit.html. The tables in `others` compare the model with other models."""
        return audit_page(self.reports, self.distances, others)

    def files(self, folder: str = "", others: Sequence[TextTable] = ()) -> dict[str, Content]:
        """Return the contents of the audit's files, by their paths under `folder`."""
        first, distances = self.every_report[0], self.distances
        record = AuditRecord(
            **vars(first.provenance or Provenance()),
            version=__version__,
            reports=[report.to_dict() for report in self.reports],
            distances=distances.to_dict() if distances else None,
        )
        examples = {
            f"adversarial.{index}": report.adversarial for index, report in enumerate(self.reports)
        }
        if distances:
            examples[_NEAREST] = distances.adversarial
        files: dict[str, Content] = {
            AUDIT_RECORD.file: AUDIT_RECORD.encoded(record),
            EXAMPLES: partial(_write_examples, examples | {"labels": first.labels}),
            PAGE: self.page(others),
        }
        if table := image_table(self.reports, distances, record.sources):
            files[TABLE] = table
        return {PurePosixPath(folder, name).as_posix(): content for name, content in files.items()}

    def save(self, folder: Path) -> None:
        with output_folder(folder, "saving", RECORDS) as output:
            replace_audit(output, self.files())

    def __str__(self) -> str:
        distances, if_broken = self.distances, SEE_DISTANCES
        if distances and self.reports:
            # The reports at the budgets print the same warnings and assumption.
            distances = replace(distances, warnings=[], provenance=None)
            if_broken = (
                "No image is robust at this budget, so compare models by the median smallest "
                f"perturbation, which is {distances.axis.text(distances.median)}."
            )
        texts = [str(distances)] if distances else []
        # The advice is given once, and only where no budget tells more.
        attacked = [report for report in self.reports if report.eps]
        smallest = min(attacked, key=lambda report: report.eps, default=None)
        texts += [report.text(if_broken if report is smallest else "") for report in self.reports]
        return "\n\n".join(texts)


def load_audit(folder: str | os.PathLike[str]) -> list[AuditReport] | list[DistanceReport]:
    """Return the reports that `gccs audit --out` or `AuditReport.save` wrote, one for each eps.

    An audit of distances alone has no eps, and gives a list of its one `DistanceReport`.
    If `audit.json` was kept without `examples.safetensors`, `adversarial` is empty.
    """
    findings = Findings.read(folder)
    return [findings.distances] if findings.distances and not findings.reports else findings.reports


def _read_examples(path: Path) -> dict[str, Tensor]:
    try:
        examples = safetensors.torch.load_file(path) if path.exists() else {}
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}).") from error
    # The tensors map the file, and Windows cannot replace a mapped file with a later audit's.
    return {key: copied_off(tensor) for key, tensor in examples.items()}


def _write_examples(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file({key: tensor.cpu() for key, tensor in tensors.items()}, path)
    except SafetensorError as error:  # A full disk is reported in this way.
        raise OSError(str(error)) from error
