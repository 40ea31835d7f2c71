"""Reading a saved audit, in any version of its format."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ...warning import WarningRecord
from .files import EXAMPLES, FORMAT, FORMAT_VERSION, SUMMARY
from .provenance import Provenance
from .report import AuditReport

_NOT_RECORDED: dict[str, Any] = dict.fromkeys(("model", "weights_sha256", "effort", "seed"))


def load_audit(folder: str | os.PathLike[str]) -> list[AuditReport]:
    """The reports that `gccs audit --out` or `AuditReport.save` wrote, one for each eps.

    If `audit.json` was kept without `examples.safetensors`, `adversarial` is empty.
    """
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / SUMMARY
    if not path.is_file():
        raise FileNotFoundError(f"There is no saved audit in {folder}: it has no {SUMMARY}.")
    try:
        summary = json.loads(path.read_bytes())
        is_newer = summary["format"] == FORMAT and summary["format_version"] > FORMAT_VERSION
        if not is_newer:
            return _reports(summary, path.with_name(EXAMPLES))
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged, or is not an audit's record ({error!r}).") from error
    except SafetensorError as error:
        raise ValueError(f"{path.with_name(EXAMPLES)} is damaged ({error}).") from error
    raise ValueError(
        f"{path} has format version {summary['format_version']}, newer than this release's "
        f"{FORMAT_VERSION}. Upgrade gccs-plugin."
    )


def _reports(summary: dict[str, Any], examples_file: Path) -> list[AuditReport]:
    examples = safetensors.torch.load_file(examples_file) if examples_file.exists() else {}
    known = {
        field.name: summary[field.name] for field in fields(Provenance) if field.name in summary
    }
    known.setdefault("preprocessing", {})
    provenance = Provenance(**_NOT_RECORDED | known)
    return [
        _report(record, examples.get(f"adversarial.{at}", torch.zeros(0)), provenance)
        for at, record in enumerate(summary["reports"])
    ]


def _report(record: dict[str, Any], adversarial: Tensor, provenance: Provenance) -> AuditReport:
    correct, survived = (torch.tensor(record[key]).bool() for key in ("correct", "survived"))
    labels = torch.tensor(record["labels"]).long()
    if not correct.shape == survived.shape == labels.shape:
        raise ValueError("its lists differ in length")
    return AuditReport(
        float(record["eps"]),
        record["norm"],
        correct,
        survived,
        record["by_attack"],
        adversarial,
        list(map(WarningRecord.from_text, record["warnings"])),
        record.get("images_sha256", ""),
        labels,
        {int(index): name for index, name in record["class_names"].items()},
        _tensor(record.get("targets")),
        _predictions=_pair(record.get("predictions"), torch.long),
        _sizes=_tensor(record.get("sizes")),
        _chances=_pair(record.get("chances"), torch.float64),
        _provenance=provenance,
        _survived_autoattack=_tensor((record.get("autoattack") or {}).get("survived")),
    )


def _tensor(values: list[Any] | None) -> Tensor | None:
    return None if values is None else torch.tensor(values)


def _pair(values: list[Any] | None, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    if values is None:
        return None
    return torch.tensor(values[0], dtype=dtype), torch.tensor(values[1], dtype=dtype)
