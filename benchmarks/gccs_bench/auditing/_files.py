"""Saving audits: audit.json, the examples, and a page that shows them."""

import base64
import io
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
import safetensors.torch
from PIL import Image
from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.common.storage import write_atomically

if TYPE_CHECKING:
    from ._report import AuditReport

FORMAT, FORMAT_VERSION = "gccs-audit", 1
_SUMMARY, _EXAMPLES, _PAGE = "audit.json", "examples.safetensors", "audit.html"
_CLASSES_SHOWN = 50


def prepare_folder(folder: Path) -> None:
    """An earlier audit there will be replaced. Anyone else's files of those names are refused."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [name for name in (_SUMMARY, _EXAMPLES, _PAGE) if (folder / name).exists()]
    ours = f'"format": "{FORMAT}"'.encode()
    if taken and not (taken[0] == _SUMMARY and ours in (folder / _SUMMARY).read_bytes()[:100]):
        raise ValueError(f"{folder} has a {taken[0]} that no audit wrote. Choose another folder.")


def save_reports(
    reports: Sequence["AuditReport"],
    folder: Path,
    notes: Sequence[str] = (),
    sources: Sequence[str | int] = (),
) -> None:
    prepare_folder(folder)
    summary = {"format": FORMAT, "format_version": FORMAT_VERSION, "version": __version__}
    summary |= {"notes": list(notes), "sources": list(sources)}
    summary |= {"reports": [report.to_dict() for report in reports]}
    write_atomically(folder / _SUMMARY, f"{json.dumps(summary)}\n".encode())

    source = (files(__package__) / "audit.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(reports=reports, notes=notes, png=_png, most=_CLASSES_SHOWN)
    write_atomically(folder / _PAGE, page.encode())

    examples = {f"adversarial.{at}": one.adversarial.cpu() for at, one in enumerate(reports)}
    content = safetensors.torch.save(examples | {"labels": reports[0].labels})
    write_atomically(folder / _EXAMPLES, content)


def _png(image: Tensor) -> str:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
