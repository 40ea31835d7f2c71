"""The formats of audit.json and comparison.json."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gccs_plugin.preprocessing.normalize import Normalize
from gccs_plugin.preprocessing.steps import Preprocessing

from ...measures import Comparison
from ...storage import Json, RecordFormat


@dataclass(frozen=True)
class Provenance:
    """Records what was audited and how. Version 1 of audit.json has only notes and sources."""

    model: str | None = None
    weights_sha256: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    effort: str | None = None
    seed: int | None = None
    network: str | None = None  # For a file of weights.
    dataset: str | None = None
    outputs: list[int] | None = None  # The model's output for each label, if the rest are masked.
    notes: list[str] = field(default_factory=list)
    sources: list[str] | list[int] = field(default_factory=list)
    assumption: str | None = None  # That the images are unseen, where nothing could check it.


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Provenance):
    """Holds the contents of audit.json, with each report as its `to_dict` gives it."""

    version: str  # Of the release that wrote it.
    reports: list[Json]
    distances: Json | None = None


@dataclass(frozen=True)
class Difference:
    """Holds the second model's accuracies minus the first's. Models are numbered from 1."""

    first: int
    second: int
    clean: Comparison
    robust: Comparison


@dataclass(frozen=True)
class ComparisonAtBudget:
    """Compares several models at one budget."""

    norm: str
    eps: float
    differences: list[Difference]
    transfer: list[list[float | None]]  # The diagonal has the robust accuracies.


@dataclass(frozen=True)
class ModelComparison:
    """Holds the contents of comparison.json. Each model's audit is in one of the `folders`."""

    models: list[str]
    folders: list[str]
    budgets: list[ComparisonAtBudget]


AUDIT_RECORD = RecordFormat("audit.json", "gccs-audit", 2, AuditRecord, receipted=("images.csv",))
COMPARISON_RECORD = RecordFormat("comparison.json", "gccs-audit-comparison", 1, ModelComparison)


def preprocessing_record(
    model: nn.Module, steps: Preprocessing, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Describe the `steps` that come before `model`, or those inside a model that `wrap` made."""
    inner = next((part for part in model.modules() if isinstance(part, Normalize)), None)
    if inner is not None and steps.statistics is None:
        mean, std = (
            tuple(round(value, 6) for value in part.flatten().tolist())
            for part in (inner.mean, inner.std)
        )
        bgr = steps.bgr != (inner.order is not None)
        steps = Preprocessing((mean, std), bgr, "inside the model", steps.resizing)
    resizing = steps.resizing.description if steps.resizing else None
    return {"shape": list(shape), "resizing": resizing, **steps.to_dict()}
