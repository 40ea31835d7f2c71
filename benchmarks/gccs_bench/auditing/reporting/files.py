"""Saving audits: audit.json, the examples, a table of the images, and a page that shows them."""

import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors.torch
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from gccs_plugin import __version__

from ...rendering import page
from ...storage import Content, output_folder
from .gallery import BrokenImage
from .image_table import ImageOutcomes, image_table
from .records import AUDIT_RECORD, AuditRecord, BudgetRecord, DistanceRecord, Provenance

EXAMPLES, _PAGE, _TABLE = "examples.safetensors", "audit.html", "images.csv"
AUDIT_FILES = AUDIT_RECORD.file, EXAMPLES, _PAGE, _TABLE
_CLASSES_SHOWN = 50


class ClassSection(NamedTuple):
    """What the page shows of one class."""

    name: int | str
    robust: float
    clean: float
    images: int
    broken: list[tuple[BrokenImage, int | str]]  # Each with the class that it was taken for.


class ReportFiles(NamedTuple):
    """What one report adds to the files."""

    record: BudgetRecord | DistanceRecord
    examples: Tensor
    labels: Tensor
    outcomes: ImageOutcomes | None
    heading: str
    text: str
    classes: Sequence[ClassSection] = ()
    figure: bytes = b""  # A PNG file.


def audit_files(provenance: Provenance | None, parts: Sequence[ReportFiles]) -> dict[str, Content]:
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
    files: dict[str, Content] = {
        AUDIT_RECORD.file: AUDIT_RECORD.encoded(record),
        EXAMPLES: partial(_write_examples, examples | {"labels": parts[0].labels}),
        _PAGE: page("audit", parts=parts, record=record, as_png=_png, most=_CLASSES_SHOWN),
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


def _png(image: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return file.getvalue()


def audit_names(folder: str = "") -> list[str]:
    """From a command's output folder."""
    return [PurePosixPath(folder, name).as_posix() for name in AUDIT_FILES]
