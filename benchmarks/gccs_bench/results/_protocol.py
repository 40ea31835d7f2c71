"""All that a table's figures depend on, apart from their row and seed."""

from dataclasses import dataclass
from typing import Any

from gccs_adapters.attacks import Attack, Threat
from gccs_plugin.common.norms import NORMS, Linf

from ..training import Setup


@dataclass(frozen=True)
class DataRecord:
    fingerprint: str
    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    train_images: int


@dataclass(frozen=True)
class TuningPlan:
    mode: str  # "stored", "always" or "never"
    train_images: int = 10_000
    validation_images: int = 500


@dataclass(frozen=True)
class AttackRecord:
    eps: float
    toolkit: str
    test_images: int
    images: int
    jsma_images: int  # The sample of each attack that has a budget of its own.
    curve_images: int
    stock: dict[str, dict[str, Any]]  # Each attack's settings.


@dataclass(frozen=True)
class Protocol:
    dataset: str
    preset: str | None
    data: DataRecord
    training: Setup
    model_source: str | None
    tuning: TuningPlan
    attacks: AttackRecord

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[Linf.name](), self.attacks.eps)


@dataclass(frozen=True)
class Column:
    """What the report says of an attack. It is stored, so that redrawing runs no user's code."""

    name: str
    title: str
    label: str
    description: str
    axis_label: str
    has_own_budget: bool

    @classmethod
    def of(cls, attack: Attack, threat: Threat) -> "Column":
        texts = attack.name, attack.title, attack.label, attack.describe(threat)
        return cls(*texts, threat.norm.axis_label, attack.has_own_budget)
