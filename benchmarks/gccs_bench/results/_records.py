"""Runs, trials and results."""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from ..defenses import BASELINE
from ._protocol import Column, Protocol

# The outcomes that every run has besides its attacks'.
CLEAN, WORST_CASE = "clean", "worst_case"
# In protocol 1, trials were short and only cross-entropy had its weight decay tuned.
PROTOCOL_VERSION = 2
# Audit 1 followed plain gradients, and had no worst case beside JSMA.
AUDIT_VERSION = 2
# The clean accuracy that a pick may give up. Without a limit, a decay so strong that the network
# forgets whole classes wins on the mean, and every fine-tuned row would start from that network.
CLEAN_TOLERANCE = 0.05

# For each attack, (budget, accuracy) points.
Curves = dict[str, list[tuple[float, float]]]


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

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


@dataclass(frozen=True)
class Trial:
    """Its accuracies are on validation images. A collapsed trial is not attacked."""

    setting: int | float | None  # None where the row has none to tune.
    weight_decay: float
    learning_rate: float
    clean: float
    worst_case: float | None  # None where tuning goes by clean accuracy alone.
    warnings: list[str] = field(default_factory=list)
    collapsed: str | None = None
    eps_factor: int | float | None = None  # None where it is no knob of its own.

    @classmethod
    def pooled(cls, repeats: list["Trial"]) -> "Trial":
        """Their means. One repeat's warning or collapse counts for all."""
        warnings = {text.partition(":")[0]: text for one in repeats for text in one.warnings}
        worst = [one.worst_case for one in repeats if one.worst_case is not None]
        return replace(
            repeats[0],
            clean=round(fmean(one.clean for one in repeats), 4),
            worst_case=round(fmean(worst), 4) if worst else None,
            warnings=list(warnings.values()),
            collapsed=next((one.collapsed for one in repeats if one.collapsed), None),
        )


@dataclass(frozen=True)
class Tuning:
    """The knobs are those of the trial that won."""

    pick: int | float | None
    weight_decay: float
    learning_rate: float
    trials: list[Trial]
    protocol_version: int = PROTOCOL_VERSION
    eps_factor: int | float | None = None

    @classmethod
    def best_of(cls, trials: list[Trial]) -> "Tuning":
        """A figure that the audit doubts never beats one that it trusts."""
        left = [trial for trial in trials if not trial.collapsed] or trials
        left = [trial for trial in left if not trial.warnings] or left
        least_clean = max(trial.clean for trial in left) - CLEAN_TOLERANCE
        left = [trial for trial in left if trial.clean >= least_clean]
        best = max(left, key=lambda trial: trial.clean + (trial.worst_case or 0))
        return cls(
            best.setting, best.weight_decay, best.learning_rate, trials, eps_factor=best.eps_factor
        )

    def picked(self, trial: Trial) -> bool:
        ours = self.pick, self.weight_decay, self.learning_rate, self.eps_factor
        return ours == (trial.setting, trial.weight_decay, trial.learning_rate, trial.eps_factor)

    @property
    def at_grid_ends(self) -> list[str]:
        """The knobs whose picks are the least or the most that was tried. None lies below zero."""
        picks = {
            "setting": self.pick,
            "weight_decay": self.weight_decay,
            "learning_rate": self.learning_rate,
            "eps_factor": self.eps_factor,
        }
        tried = {knob: {getattr(trial, knob) for trial in self.trials} for knob in picks}
        return [
            knob.replace("_", " ")
            for knob, values in tried.items()
            if len(values) > 1 and picks[knob] and picks[knob] in (min(values), max(values))
        ]


@dataclass(frozen=True)
class Samples:
    """The first few images as base64 PNG strips, with their labels and the worst predictions."""

    clean: str
    adversarial: str
    labels: list[int]
    predictions: list[int]


@dataclass(frozen=True)
class GaussianFit:
    """Means over the classes. The offset and the spread are in target standard deviations."""

    offset: float
    spread: float
    kurtosis: float


@dataclass(frozen=True)
class OutputSummary:
    separability: float | None
    range: tuple[float, float]
    histograms: dict[str, dict[str, list[int]]]  # Of the "own" and the "rival" output, by class.
    gaussian: GaussianFit | None = None


@dataclass(frozen=True)
class Attacked:
    """What the attacks left at one eps."""

    eps: float
    outcomes: dict[str, Outcomes]
    by_attack: dict[str, float]
    warnings: list[str]


@dataclass(frozen=True)
class Run:
    """One row at one seed. A collapsed run has only its clean outcomes."""

    row: str
    seed: int
    source: str | None  # A digest of the user's file or function behind the row.
    title: str
    setting: str | None = None
    epochs: int | float | None = None
    chosen_epoch: int | float | None = None
    diverged: bool = False
    collapsed: str | None = None
    warnings: list[str] = field(default_factory=list)
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    by_attack: dict[str, float] = field(default_factory=dict)
    samples: Samples | None = None
    outputs: OutputSummary | None = None
    curves: Curves | None = None
    environment: str = ""
    at_other_eps: list[Attacked] = field(default_factory=list)
    weight_decay: float | None = None
    learning_rate: float | None = None
    checkpoint: str | None = None  # From the folder.
    protocol_version: int = PROTOCOL_VERSION
    caveat: str | None = None
    audit_version: int = 1

    def at(self, eps: float) -> "Run":
        """As if one of the other budgets were the first."""
        for other in self.at_other_eps:
            if other.eps == eps:
                outcomes = {CLEAN: self.outcomes[CLEAN]} | other.outcomes
                return replace(self, outcomes=outcomes, warnings=other.warnings)
        return self


@dataclass(frozen=True)
class Results:
    protocol: Protocol
    commands: list[str]
    columns: list[Column]
    tuning: dict[str, Tuning]
    runs: list[Run]
    row_options: dict[str, dict[str, Any]] = field(default_factory=dict)
    labels: list[int] | None = None  # Of the test images, in the outcomes' order.
    data_warnings: list[str] = field(default_factory=list)
    gain_over: str = BASELINE  # The row that the others are paired with.

    @property
    def old_rows(self) -> set[str]:
        """Those of an earlier protocol. More seeds of them keep its picks."""
        versions = [(name, tuning.protocol_version) for name, tuning in self.tuning.items()]
        versions += [(run.row, run.protocol_version) for run in self.runs]
        return {name for name, version in versions if version < PROTOCOL_VERSION}

    def by_eps(self) -> list["Results"]:
        """A view for each budget. Attacks with a budget of their own are in the first alone."""
        shared = [column for column in self.columns if not column.has_own_budget]
        views = [self]
        for eps in self.protocol.attacks.other_eps:
            protocol = replace(self.protocol, attacks=replace(self.protocol.attacks, eps=eps))
            runs = [run.at(eps) for run in self.runs]
            views.append(replace(self, protocol=protocol, columns=shared, runs=runs))
        return views
