"""The files in which an audit is saved, and reading them back."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gccs_plugin import __version__

from ..rendering.tables import TextTable, csv_file, csv_text
from ..storage.output import Content, OutputFolder, output_folder
from ..storage.records import Json, from_json
from .page import audit_page
from .reports import (
    AUDIT_RECORD,
    COMPARISON_RECORD,
    SEE_DISTANCES,
    AuditRecord,
    AuditReport,
    DistanceReport,
    Provenance,
    Report,
)
from .tally import copied_off

EXAMPLES, PAGE, TABLE = "examples.safetensors", "audit.html", "images.csv"
RECORDS = AUDIT_RECORD, COMPARISON_RECORD


def audit_names(folder: str = "") -> list[str]:
    """Return the paths of one model's audit under `folder`."""
    names = AUDIT_RECORD.file, EXAMPLES, PAGE, TABLE
    return [PurePosixPath(folder, name).as_posix() for name in names]


def earlier_audit(output: OutputFolder) -> list[str]:
    """Return the files of the audit that is in the folder now, whether of one model or several."""
    folders, names = [""], []
    if COMPARISON_RECORD.is_in(output.path):
        names.append(COMPARISON_RECORD.file)
        with suppress(ValueError):
            folders += COMPARISON_RECORD.read(output.path / COMPARISON_RECORD.file).folders
    for record in (output.path / AUDIT_RECORD.file, *output.path.glob(f"*/{AUDIT_RECORD.file}")):
        folder = "" if record.parent == output.path else record.parent.name
        # A numbered folder with a receipt is left over from a comparison before the last.
        is_left_over = folder[:1].isdecimal() and output.is_own(f"{folder}/{record.name}")
        if (folder in folders or is_left_over) and AUDIT_RECORD.is_in(record.parent):
            names += [name for name in audit_names(folder) if (output.path / name).is_file()]
    return names


def replace_audit(output: OutputFolder, files: Mapping[str, Content]) -> Path | None:
    """Replace the folder's audit with these files, and return where the old one is kept, if so.

    With `overwrite` the earlier audit is deleted, unless the folder has no receipt for one of its
    files that no new file replaces.
    """
    old = earlier_audit(output)
    is_all_ours = all(output.is_own(name) for name in old if name not in files)
    return output.replace(files, old, keeps_earlier=not (output.overwrite and is_all_ours))


_COLUMNS = ("file", "label", "prediction", "fell", "fell_to", "distance")


def image_table(
    reports: Sequence[AuditReport], distances: DistanceReport | None, sources: Sequence[object]
) -> bytes | None:
    """Return the contents of images.csv, or None for a loaded audit that has no predictions.

    The columns `fell_to` and `distance` describe an image's nearest example in any report.
    """
    sizes, attacked, first = [], [], distances or reports[0]
    if distances and distances.predictions:
        sizes, attacked = [distances.distances], [distances.predictions[1]]
    for report in reports:
        if report.predictions and report.sizes is not None:
            sizes.append(report.sizes.masked_fill(report.survived, torch.inf))
            attacked.append(report.predictions[1])
    if not (sizes and first.predictions):
        return None
    smallest, nearest = torch.stack(sizes).min(dim=0)
    attacked_class = torch.stack(attacked).gather(0, nearest[None])[0]
    succeeded = smallest.isfinite()
    if reports:  # An image then counts only if an attack succeeded within a budget.
        succeeded = ~torch.stack([report.survived for report in reports]).all(dim=0)

    def name(index: int) -> str:
        return csv_text(first.class_names.get(index, str(index)))

    rows: list[Sequence[object]] = [_COLUMNS]
    columns = first.labels, first.predictions[0], succeeded, attacked_class, smallest
    for source, label, predicted, has_succeeded, other, distance in zip(
        sources or range(len(succeeded)), *(column.tolist() for column in columns), strict=True
    ):
        clean = [csv_text(str(source)), name(label), name(predicted)]
        size = f"{distance:.7g}" if math.isfinite(distance) else ""
        rows.append([*clean, has_succeeded, name(other) if has_succeeded else "", size])
    return csv_file(rows)


R = TypeVar("R", bound=Report)

_NEAREST = "nearest"  # The examples at the smallest distances are stored under this key.


@dataclass(frozen=True)
class Findings:
    """Holds one report for each budget, and the smallest perturbations if they were sought."""

    every_report: Sequence[Report]

    @property
    def reports(self) -> list[AuditReport]:
        return [report for report in self.every_report if isinstance(report, AuditReport)]

    @property
    def distances(self) -> DistanceReport | None:
        found = (report for report in self.every_report if isinstance(report, DistanceReport))
        return next(found, None)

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

        nearest = [report(DistanceReport, record.distances, _NEAREST)] if record.distances else []
        numbered = enumerate(record.reports)
        reports = [
            report(AuditReport, stored, f"adversarial.{index}") for index, stored in numbered
        ]
        return cls([*nearest, *reports])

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
