"""What a table measured, and what each of its stages depends on."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gccs_adapters.attacks.base import Attack
from gccs_adapters.checks import Threat
from gccs_plugin.adversarial.norms import L0, NORMS

from ..defenses.defense import BASELINE, FINE_TUNED, Defense, RowNetwork
from ..measures import WarningRecord, first_of_each_kind
from ..options.parsing import flag_name
from ..options.sections import Measuring, Settings, Training, TuningPlan

# The outcomes that every run has besides its attacks'.
CLEAN, WORST_CASE = "clean", "worst_case"
# Each run records these. Raise one when a change makes new figures incomparable with stored ones.
PROTOCOL_VERSION = 3
AUDIT_VERSION = 6
CODE_KEYS = ("the network's code", "the network's first weights")
_ROUNDING = 1e-4  # A loss's value may differ by this fraction between machines.

_OF_TRAINING = (
    *("setting", "epochs", "chosen_epoch", "diverged", "weight_decay", "learning_rate"),
    *("checkpoint", "protocol_version", "caveat", "given_input"),
)

# Each attack has a list of (budget, accuracy) points.
Curves = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class DataRecord:
    """Identifies a table's data set, and records its shape, classes and size."""

    fingerprint: str
    shape: tuple[int, int, int]
    class_names: tuple[str, ...]
    train_images: int
    validation_images: int | None = None  # It is set if they are apart from the training set.


@dataclass(frozen=True)
class TableProtocol:
    """All that a table's figures depend on, apart from their row and seed."""

    dataset: str
    data: DataRecord
    settings: Settings
    stock: dict[str, dict[str, Any]]  # Each attack's own settings.
    model_source: str | None  # The fingerprint of the network, if it is a user's code.
    trial_effort: str  # The trials were audited with this, whatever the runs' effort is now.
    start_weights: str | None = None  # A digest, if the network comes with trained weights.

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.settings.norm](), self.settings.eps[0])

    def threat_for(self, attack: Attack) -> Threat:
        """Return an attack's threat model, which is the table's unless it has its own budget."""
        return attack.threat(self.threat, math.prod(self.data.shape))

    def training_key(self) -> dict[str, Any]:
        """Return all that the training of every defense depends on, under the flags' names."""
        training = Training.of(self.settings).but(eps=self.settings.eps[:1])
        key = {"dataset": self.dataset, "data": self.data, **_by_flag(vars(training))}
        digests = zip(CODE_KEYS, (self.model_source, self.start_weights), strict=True)
        return key | {name: value for name, value in digests if value}

    def tuning_key(self) -> dict[str, Any]:
        """Return all that the search for hyperparameters depends on, besides training."""
        return _by_flag(vars(TuningPlan.of(self.settings)))

    def attack_key(self) -> dict[str, Any]:
        """Return all that the figures of a trained model depend on."""
        key = _by_flag(self._attack_settings()) | {"attacks": tuple(self.stock)}
        return key | {f"the attack {name}": settings for name, settings in self.stock.items()}

    def with_attacks_of(self, other: "TableProtocol") -> "TableProtocol":
        """Return this protocol with the other's attacks, budgets and attacked images."""
        settings = self.settings.but(**other._attack_settings())
        return replace(self, settings=settings, stock=other.stock)

    def _attack_settings(self) -> dict[str, Any]:
        return vars(Measuring.of(self.settings)) | {"eps": self.settings.eps}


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
        """The key of the outcomes under both this attack and the audit, at the attack's budget."""
        return f"worst_case_{self.name}"

    @classmethod
    def of(cls, attack: Attack, threat: Threat) -> "Column":
        texts = attack.name, attack.title, attack.label, attack.describe(threat)
        return cls(*texts, threat.norm.axis_label, attack.has_own_budget, threat.norm.symbol)


@dataclass(frozen=True)
class Outcomes:
    """Whether each image was classified correctly."""

    correct: int
    images: int
    bits: str  # Hexadecimal, with the first image in the highest bit.

    @classmethod
    def of(cls, right: Tensor) -> "Outcomes":
        return cls(int(right.sum()), len(right), np.packbits(right.numpy()).tobytes().hex())

    def unpacked(self) -> np.ndarray:
        return np.unpackbits(np.frombuffer(bytes.fromhex(self.bits), np.uint8))[: self.images]

    def as_mask(self) -> Tensor:
        return torch.from_numpy(self.unpacked() > 0)

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


@dataclass(frozen=True)
class Hyperparameters:
    """Holds the values that tuning selects for one defense.

    `setting` is the defense's own hyperparameter, such as the weight of its regulariser.
    `eps_factor` scales the eps at which it trains.
    """

    setting: float | None
    weight_decay: float
    learning_rate: float
    eps_factor: float | None = None

    @property
    def optimizer(self) -> tuple[float, float]:
        """The learning rate and the weight decay, which mean the same for every defense."""
        return self.learning_rate, self.weight_decay


@dataclass(frozen=True)
class Trial:
    """One choice of hyperparameters, with its accuracies on validation images.

    A collapsed trial is not attacked. One that drew a warning was attacked again with more effort,
    and `worst_case` counts both attacks.
    """

    setting: int | float | None  # None if the defense has no hyperparameter of its own to tune.
    weight_decay: float
    learning_rate: float
    clean: float
    worst_case: float | None  # None where tuning goes by clean accuracy alone.
    warnings: list[WarningRecord] = field(default_factory=list)
    collapsed: str | None = None
    eps_factor: int | float | None = None  # None where it is not tuned apart from the setting.

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.setting, self.weight_decay, self.learning_rate, self.eps_factor)

    @classmethod
    def pooled(cls, repeats: list["Trial"]) -> "Trial":
        """Average the repeats of a trial. A warning or a collapse in one counts for all."""
        worst = [trial.worst_case for trial in repeats if trial.worst_case is not None]
        return replace(
            repeats[0],
            clean=round(fmean(trial.clean for trial in repeats), 4),
            worst_case=round(fmean(worst), 4) if worst else None,
            warnings=first_of_each_kind(warning for trial in repeats for warning in trial.warnings),
            collapsed=next((trial.collapsed for trial in repeats if trial.collapsed), None),
        )


@dataclass(frozen=True)
class Tuning:
    """Holds a defense's trials and the selected hyperparameters. `pick` is the `setting`."""

    pick: int | float | None
    weight_decay: float
    learning_rate: float
    trials: list[Trial]
    protocol_version: int = PROTOCOL_VERSION
    eps_factor: int | float | None = None
    clean_floor: float | None = None
    source: str | None = None  # It identifies the user's code, as `Run.source` does.

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.pick, self.weight_decay, self.learning_rate, self.eps_factor)

    @property
    def selected(self) -> Trial:
        return next(filter(self.is_selected, self.trials))

    def is_selected(self, trial: Trial) -> bool:
        return trial.hyperparameters == self.hyperparameters

    @property
    def at_grid_ends(self) -> list[str]:
        """The selected hyperparameters that are the smallest or largest tried, and not zero."""
        ends = []
        for name, value in vars(self.hyperparameters).items():
            tried = {getattr(trial, name) for trial in self.trials}
            if len(tried) > 1 and value and value in (min(tried), max(tried)):
                ends.append(name.replace("_", " "))
        return ends


@dataclass(frozen=True)
class Samples:
    """The first few images as PNG strips, with their labels and the predictions under attack."""

    clean: str
    adversarial: str
    labels: list[int]
    predictions: list[int]


@dataclass(frozen=True)
class GaussianFit:
    """How well the outputs fit their target Gaussians, averaged over the classes.

    The offset and the spread are in target standard deviations.
    """

    offset: float
    spread: float
    kurtosis: float


@dataclass(frozen=True)
class OutputSummary:
    """Summarises a model's outputs on the clean test images."""

    separability: float | None
    range: tuple[float, float]
    # For each class, "own" counts the true class's output, and "rival" the largest other output.
    histograms: dict[str, dict[str, list[int]]]
    gaussian: GaussianFit | None = None


@dataclass(frozen=True)
class Attacked:
    """A model's outcomes under the attacks at one eps."""

    eps: float
    outcomes: dict[str, Outcomes]
    by_attack: dict[str, float]
    warnings: list[WarningRecord]


@dataclass(frozen=True)
class Run:
    """One row at one seed. A collapsed run has only its clean outcomes."""

    row: str
    seed: int
    source: str | None  # It identifies the user's code or model behind the row.
    title: str
    setting: str | None = None
    epochs: int | float | None = None
    chosen_epoch: int | float | None = None
    diverged: bool = False
    collapsed: str | None = None
    warnings: list[WarningRecord] = field(default_factory=list)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    by_attack: dict[str, float] = field(default_factory=dict)
    samples: Samples | None = None
    outputs: OutputSummary | None = None
    curves: Curves | None = None
    environment: str = ""
    at_other_eps: list[Attacked] = field(default_factory=list)
    weight_decay: float | None = None
    learning_rate: float | None = None
    checkpoint: str | None = None  # The path is relative to the table's folder.
    protocol_version: int = PROTOCOL_VERSION
    caveat: str | None = None
    audit_version: int = AUDIT_VERSION
    notes: list[str] = field(default_factory=list)  # Why its figures may not be comparable.
    # The kinds of warning that concern only an attack with a budget of its own.
    warned_at_own_budget: list[str] = field(default_factory=list)
    given_input: list[str] = field(default_factory=list)  # How a user's file was read.

    @property
    def is_given(self) -> bool:
        """Whether it is a user's model, which the table did not train."""
        return self.epochs is None

    @property
    def stored_checkpoint(self) -> str | None:
        """Its checkpoint inside the folder, whatever path results.json gives for it."""
        return self.checkpoint and f"checkpoints/{Path(self.checkpoint).name}"

    def unattacked(self) -> "Run":
        """Return the run with only the facts of its training or of its file."""
        blank = Run(self.row, self.seed, self.source, self.title)
        return replace(blank, **{name: getattr(self, name) for name in _OF_TRAINING})

    def at(self, eps: float) -> "Run":
        """Return the run as if `eps` were the table's first budget."""
        for other in self.at_other_eps:
            if other.eps == eps:
                outcomes = {CLEAN: self.outcomes[CLEAN]} | other.outcomes
                return replace(
                    self, outcomes=outcomes, warnings=other.warnings, warned_at_own_budget=[]
                )
        return self


@dataclass(frozen=True)
class Results:
    """Holds all that results.json stores about a table."""

    protocol: TableProtocol
    commands: list[str]
    columns: list[Column]
    tuning: dict[str, Tuning]
    runs: list[Run]
    row_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    labels: list[int] | None = None  # These are the test images' labels, in the outcomes' order.
    data_warnings: list[WarningRecord] = field(default_factory=list)
    gain_over: str = BASELINE  # The row that the others are paired with.
    loss_values: dict[str, float] = field(default_factory=dict)  # See `Defense.loss_value`.
    # Rows whose runs `--tune-only` has outdated, with the seeds that have yet to run again.
    pending: dict[str, list[int]] = field(default_factory=dict)
    earlier_tuning: str | None = None  # It describes the tuning of an earlier release.
    version: str | None = None  # This release wrote it. The first ones recorded none.
    # A user's folder can have the name of a built-in data set.
    has_built_in_data: bool = True

    @property
    def trained_rows(self) -> list[str]:
        """The names of the defenses that it has tuned or trained, or has yet to train again."""
        trained = (run.row for run in self.runs if not run.is_given)
        return list(dict.fromkeys([*self.tuning, *trained, *self.pending]))

    def network_of(self, row: str) -> RowNetwork:
        """Return a row's own network and transform. A fine-tuned one has the baseline's too."""
        start = self.row_options.get(BASELINE, {}) if row.endswith(FINE_TUNED) else {}
        return RowNetwork.of(start | self.row_options.get(row, {}))

    def has_same_loss(self, row: Defense) -> bool:
        """Tell whether a defense's loss still has its stored value on the fixed batch."""
        stored, value = self.loss_values.get(row.name), row.loss_value
        return stored is None or value is None or math.isclose(stored, value, rel_tol=_ROUNDING)

    def by_eps(self) -> list["Results"]:
        """Return a view for each eps. Only the first has the attacks with their own budget."""
        shared = [column for column in self.columns if not column.has_own_budget]
        views = [self]
        for eps in self.protocol.settings.eps[1:]:
            protocol = replace(self.protocol, settings=self.protocol.settings.but(eps=(eps,)))
            runs = [run.at(eps) for run in self.runs]
            views.append(replace(self, protocol=protocol, columns=shared, runs=runs))
        return views


def checkpoint_name(stem: str) -> str:
    """Return a checkpoint's path in the table's folder, without colons or further slashes."""
    return f"checkpoints/{re.sub(r'[:/]', '-', stem)}.safetensors"


def _by_flag(options: Mapping[str, Any]) -> dict[str, Any]:
    return {flag_name(name): value for name, value in options.items()}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Return each part of a stage's key that differs, with a clause that describes the change."""
    found = {}
    for name in (name for name in now if before.get(name, now[name]) != now[name]):
        if isinstance(now[name], dict | DataRecord) or name in CODE_KEYS:
            found[name] = f"{name} has changed"
        else:
            found[name] = f"{name} was {_shown(before[name])} and is now {_shown(now[name])}"
    return found


def _shown(value: object) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)
