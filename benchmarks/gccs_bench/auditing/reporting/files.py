"""Saving audits: audit.json, the examples, a table of the images, and a page that shows them."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import safetensors.torch
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.storage.files import replacing, write_atomically

from ...output_files import keep_copies
from .gallery import BrokenImage
from .image_table import COLUMNS, ImageOutcomes, image_table
from .provenance import Provenance

FORMAT, FORMAT_VERSION = "gccs-audit", 2
SUMMARY, EXAMPLES, _PAGE, _TABLE = "audit.json", "examples.safetensors", "audit.html", "images.csv"
_FILES = SUMMARY, EXAMPLES, _PAGE, _TABLE
_CLASSES_SHOWN = 50


class ClassSection(NamedTuple):
    """What the page shows of one class."""

    name: int | str
    robust: float
    clean: float
    images: int
    broken: list[tuple[BrokenImage, int | str]]  # Each with the class that it was taken for.


class Part(NamedTuple):
    """What one report adds to the files."""

    record: dict[str, Any]
    examples: Tensor
    labels: Tensor
    outcomes: ImageOutcomes | None
    heading: str
    text: str
    classes: Sequence[ClassSection] = ()
    figure: bytes = b""  # A PNG file.


def prepare_folder(folder: Path, overwrite: bool = False) -> None:
    """Refuse a folder in which anyone else's files have an audit's names."""
    folder.mkdir(parents=True, exist_ok=True)
    has_audit = starts_with(folder / SUMMARY, f'{{"format": "{FORMAT}"')
    for name in () if overwrite else _FILES:
        is_ours = has_audit and (name != _TABLE or starts_with(folder / name, ",".join(COLUMNS)))
        if (folder / name).exists() and not is_ours:
            raise ValueError(f"{folder} has a {name} that no audit wrote. Choose another folder.")


def starts_with(path: Path, text: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(text)) == text.encode()


def write_audit(
    folder: Path,
    provenance: Provenance | None,
    budgets: Sequence[Part],
    distances: Part | None = None,
    overwrite: bool = False,
) -> Path | None:
    """Return where the audit that was in `folder` is now kept, if there was one."""
    prepare_folder(folder, overwrite)
    kept = None
    if (folder / SUMMARY).exists() and not overwrite:
        kept = keep_copies(folder, _FILES)
    summary: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION}
    summary["version"] = __version__
    summary |= asdict(provenance) if provenance else {"notes": [], "sources": []}
    summary["reports"] = [part.record for part in budgets]
    summary["distances"] = distances.record if distances else None
    write_atomically(folder / SUMMARY, f"{json.dumps(summary)}\n".encode())

    parts = [distances, *budgets] if distances else list(budgets)
    write_atomically(folder / _PAGE, _page(parts, summary).encode())
    examples = {f"adversarial.{at}": part.examples for at, part in enumerate(budgets)}
    examples |= {"nearest": distances.examples} if distances else {}
    _write_examples(folder / EXAMPLES, examples | {"labels": parts[0].labels})
    if outcomes := [part.outcomes for part in parts if part.outcomes]:
        fell = torch.stack([one.fell for one in outcomes[-len(budgets) :]]).any(dim=0)
        write_atomically(folder / _TABLE, image_table(outcomes, fell, summary["sources"]).encode())
    else:
        (folder / _TABLE).unlink(missing_ok=True)
    return kept


def _write_examples(path: Path, tensors: dict[str, Tensor]) -> None:
    with replacing(path) as partial:
        try:
            safetensors.torch.save_file({key: one.cpu() for key, one in tensors.items()}, partial)
        except SafetensorError as error:  # Such as a full disk.
            raise OSError(str(error)) from error


def _page(parts: Sequence[Part], summary: dict[str, Any]) -> str:
    source = (files(__package__) / "audit.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        parts=parts, summary=summary, png=_png, as_text=_as_text, most=_CLASSES_SHOWN
    )


def _as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _png(image: Tensor) -> str:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return _as_text(file.getvalue())
