"""Saving audits: audit.json, the examples, a table of the images, and a page that shows them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from gccs_plugin import __version__

from ...rendering import TextTable
from ...storage import Content, output_folder
from .gallery import BrokenImages
from .image_table import ImageOutcomes, image_table
from .outcome import Outcome
from .page import audit_page
from .records import (
    AUDIT_RECORD,
    AuditRecord,
    BudgetRecord,
    DistanceRecord,
    Provenance,
    image_shape,
)

EXAMPLES, _PAGE, _TABLE = "examples.safetensors", "audit.html", "images.csv"
AUDIT_FILES = AUDIT_RECORD.file, EXAMPLES, _PAGE, _TABLE


class ReportFiles(NamedTuple):
    """What one report adds to the files."""

    record: BudgetRecord | DistanceRecord
    examples: Tensor
    labels: Tensor
    outcomes: ImageOutcomes | None
    broken_images: BrokenImages


def audit_files(
    provenance: Provenance | None, parts: Sequence[ReportFiles], others: Sequence[TextTable] = ()
) -> dict[str, Content]:
    """A search for distances comes before the budgets."""
    nearest = parts[0].record if isinstance(parts[0].record, DistanceRecord) else None
    budgets = parts[1:] if nearest else parts
    record = AuditRecord(
        **vars(provenance or Provenance()),
        version=__version__,
        reports=[part.record for part in budgets if isinstance(part.record, BudgetRecord)],
        distances=nearest,
    )
    examples = {f"adversarial.{at}": part.examples for at, part in enumerate(budgets)}
    examples |= {"nearest": parts[0].examples} if nearest else {}
    found = [Outcome.of(part.record, part.broken_images) for part in parts]
    files: dict[str, Content] = {
        AUDIT_RECORD.file: AUDIT_RECORD.encoded(record),
        EXAMPLES: partial(_write_examples, examples | {"labels": parts[0].labels}),
        _PAGE: audit_page(record, found, image_shape(parts[0].examples, provenance), others),
    }
    if outcomes := [part.outcomes for part in parts if part.outcomes]:
        fell = torch.stack([one.fell for one in outcomes[-len(budgets) :]]).any(dim=0)
        files[_TABLE] = image_table(outcomes, fell, record.sources)
    return files


def save_audit(folder: Path, files: dict[str, Content]) -> None:
    with output_folder(folder, "saving", [AUDIT_RECORD]) as output:
        output.replace(files, AUDIT_FILES, keeps_earlier=True)


def _write_examples(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        safetensors.torch.save_file({key: one.cpu() for key, one in tensors.items()}, path)
    except SafetensorError as error:  # Such as a full disk.
        raise OSError(str(error)) from error


def audit_names(folder: str = "") -> list[str]:
    """From a command's output folder."""
    return [PurePosixPath(folder, name).as_posix() for name in AUDIT_FILES]
