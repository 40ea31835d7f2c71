"""All that a table's figures depend on, apart from their row and seed."""

from dataclasses import dataclass
from typing import Any

from gccs_adapters.attacks import Attack, Threat
from gccs_plugin.threat_models.norms import L0, NORMS

from ..experiment import Settings


@dataclass(frozen=True)
class DataRecord:
    fingerprint: str
    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    train_images: int
    validation_images: int | None = None  # Where they are apart from the training images.


@dataclass(frozen=True)
class Protocol:
    dataset: str
    data: DataRecord
    settings: Settings
    stock: dict[str, dict[str, Any]]  # Each attack's own settings.
    model_source: str | None  # A digest of the user's files behind the network.

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.settings.norm](), self.settings.eps[0])


@dataclass(frozen=True)
class Column:
    """What the report says of an attack. It is stored, so that redrawing runs no user's code."""

    name: str
    title: str
    label: str
    description: str
    axis_label: str
    has_own_budget: bool
    norm: str = L0.symbol  # It is shown only for an attack with a budget of its own.

    @property
    def worst_case(self) -> str:
        """The key of a run's outcomes under this attack and the audit, at the attack's budget."""
        return f"worst_case_{self.name}"

    @classmethod
    def of(cls, attack: Attack, threat: Threat) -> "Column":
        texts = attack.name, attack.title, attack.label, attack.describe(threat)
        return cls(*texts, threat.norm.axis_label, attack.has_own_budget, threat.norm.symbol)
