"""audit.json: what was audited and how, and what each report found."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gccs_plugin.preprocessing.normalize import Normalize
from gccs_plugin.preprocessing.steps import Preprocessing

from ...measures import Interval, WarningRecord
from ...storage import RecordFormat


@dataclass(frozen=True)
class Provenance:
    """All that a paper needs in order to cite the figure. Version 1 has only notes and sources."""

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


@dataclass(frozen=True)
class AutoAttackRecord:
    robust: float
    robust_with_audit: float
    survived: list[bool]


@dataclass(frozen=True)
class BudgetRecord:
    """An `AuditReport`. A pair holds the clean images' values, and then the attacked ones'."""

    eps: float
    norm: str
    clean: float
    robust: float
    balanced_clean: float
    balanced_robust: float
    clean_interval: Interval
    robust_interval: Interval
    by_class: dict[str, float]
    by_attack: dict[str, float]
    warnings: list[WarningRecord]
    class_names: dict[int, str]
    correct: list[bool]
    survived: list[bool]
    labels: list[int]
    targets: list[int] | None = None
    predictions: tuple[list[int], list[int]] | None = None
    sizes: list[float] | None = None
    chances: tuple[list[float], list[float]] | None = None
    images_sha256: str = ""
    autoattack: AutoAttackRecord | None = None

    def __post_init__(self) -> None:
        if not len(self.correct) == len(self.survived) == len(self.labels):
            raise ValueError("its lists differ in length")


@dataclass(frozen=True)
class DistanceRecord:
    """A `DistanceReport`. An infinite distance is None."""

    norm: str
    clean: float
    median: float | None
    distances: list[float | None]
    warnings: list[WarningRecord]
    class_names: dict[int, str]
    correct: list[bool]
    labels: list[int]
    targets: list[int] | None
    predictions: tuple[list[int], list[int]]

    def __post_init__(self) -> None:
        if not len(self.distances) == len(self.correct) == len(self.labels):
            raise ValueError("its lists differ in length")


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Provenance):
    version: str  # Of the release that wrote it.
    reports: list[BudgetRecord]
    distances: DistanceRecord | None = None


AUDIT_RECORD = RecordFormat("audit.json", "gccs-audit", 2, AuditRecord, receipted=("images.csv",))


def image_shape(examples: Tensor, provenance: Provenance | None) -> tuple[int, ...]:
    """A stored audit may lack its examples. It is empty if that one records no shape either."""
    recorded = provenance.preprocessing.get("shape", ()) if provenance else ()
    return tuple(examples.shape[1:] or recorded)


def preprocessing_record(
    model: nn.Module, steps: Preprocessing, shape: tuple[int, ...]
) -> dict[str, Any]:
    """`steps` come before `model`. A model that `wrap` made has its own inside."""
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
