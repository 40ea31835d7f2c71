"""Saving audits: audit.json, the examples, and a page that shows them."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import safetensors.torch
from PIL import Image
from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.storage.files import write_atomically

from ...output_files import keep_copies
from .gallery import BrokenImage

FORMAT, FORMAT_VERSION = "gccs-audit", 2
_FILES = _SUMMARY, _EXAMPLES, _PAGE = "audit.json", "examples.safetensors", "audit.html"
_CLASSES_SHOWN = 50


class ClassSection(NamedTuple):
    """What the page shows of one class."""

    name: int | str
    robust: float
    clean: float
    images: int
    broken: list[tuple[BrokenImage, int | str]]  # Each with the class that it was taken for.


def prepare_folder(folder: Path, overwrite: bool = False) -> None:
    """Refuse a folder in which anyone else's files have an audit's names."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [name for name in _FILES if (folder / name).exists()]
    if overwrite or not taken:
        return
    ours = f'"format": "{FORMAT}"'.encode()
    if taken[0] != _SUMMARY or ours not in (folder / _SUMMARY).read_bytes()[:100]:
        raise ValueError(f"{folder} has a {taken[0]} that no audit wrote. Choose another folder.")


def write_audit(
    folder: Path,
    summary: Mapping[str, Any],
    examples: dict[str, Tensor],
    sections: Sequence[tuple[str, str, list[ClassSection]]],
    overwrite: bool,
) -> Path | None:
    """`sections` has a heading, a text and the classes for each budget."""
    prepare_folder(folder, overwrite)
    kept = None
    if (folder / _SUMMARY).exists() and not overwrite:
        kept = keep_copies(folder, _FILES)
    stamp = {"format": FORMAT, "format_version": FORMAT_VERSION, "version": __version__}
    write_atomically(folder / _SUMMARY, f"{json.dumps({**stamp, **summary})}\n".encode())

    source = (files(__package__) / "audit.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(sections=sections, summary=summary, png=_png, most=_CLASSES_SHOWN)
    write_atomically(folder / _PAGE, page.encode())
    write_atomically(folder / _EXAMPLES, safetensors.torch.save(examples))
    return kept


def _png(image: Tensor) -> str:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
