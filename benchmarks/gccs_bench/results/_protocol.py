"""All that a table's figures depend on, apart from their row and seed."""

from dataclasses import asdict, dataclass
from typing import Any

from gccs_adapters.attacks import Attack, Threat
from gccs_plugin.threat_models.norms import L0, NORMS, Linf

from ..data import Regime
from ..training import Setup


@dataclass(frozen=True)
class DataRecord:
    fingerprint: str
    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    train_images: int
    validation_images: int | None = None  # Where they are apart from the training images.


@dataclass(frozen=True)
class TuningPlan:
    mode: str  # "stored", "always" or "never"
    validation_images: int = 500
    # Closer at the top, where a step buys the most robustness and the next one collapses.
    decay_factors: tuple[float, ...] = (1, 4, 16, 64, 128, 256)
    trial_length: float = 1  # A share of the real run's steps.
    # The default is that of folders which do not record it. `gccs table` has its own.
    stages: tuple[str, ...] = ("decay", "setting")
    repeats: int = 1  # Of each trial, on other validation images or another seed.
    clean_only: bool = False  # Trials are not attacked, and the most accurate one wins.


@dataclass(frozen=True)
class AttackRecord:
    eps: float
    toolkit: str
    test_images: int
    images: int
    jsma_images: int  # The sample of each attack that has a budget of its own.
    curve_images: int
    stock: dict[str, dict[str, Any]]  # Each attack's settings.
    other_eps: tuple[float, ...] = ()
    effort: str = "standard"  # Of the audit.


_ADDED_SINCE_FORMAT_1 = (
    ("training", "norm", Linf.name),
    ("training", "regime", asdict(Regime())),
    ("training", "weight_averaging", Setup.weight_averaging),
    ("training", "robust_epoch", Setup.robust_epoch),
    ("training", "balanced", Setup.balanced),
    ("data", "validation_images", DataRecord.validation_images),
    ("tuning", "stages", TuningPlan.stages),
    ("tuning", "repeats", TuningPlan.repeats),
    ("tuning", "clean_only", TuningPlan.clean_only),
    ("tuning", "decay_factors", TuningPlan.decay_factors),
    ("tuning", "trial_length", TuningPlan.trial_length),
    ("attacks", "other_eps", AttackRecord.other_eps),
    ("attacks", "effort", AttackRecord.effort),
)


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
        return Threat(NORMS[self.training.norm](), self.attacks.eps)

    def identity(self) -> dict[str, Any]:
        """What a folder is named after. Settings that format 1 had give the name that it gave."""
        plain = asdict(self)
        for section, key, default in _ADDED_SINCE_FORMAT_1:
            if plain[section][key] == default:
                del plain[section][key]
        plain["tuning"]["train_images"] = 10_000
        return plain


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
