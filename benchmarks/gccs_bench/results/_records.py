"""Runs, trials and results."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ._protocol import Column, Protocol

# The outcomes that every run has besides its attacks'.
CLEAN, WORST_CASE = "clean", "worst_case"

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
    setting: int | float
    clean: float
    worst_case: float


@dataclass(frozen=True)
class Tuning:
    pick: int | float
    trials: list[Trial]

    @property
    def at_grid_edge(self) -> bool:
        # No setting lies below zero.
        return self.pick != 0 and self.pick in (self.trials[0].setting, self.trials[-1].setting)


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
class Audited:
    survived: Outcomes
    by_attack: dict[str, float]
    warnings: list[str]
    samples: Samples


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


@dataclass(frozen=True)
class Results:
    protocol: Protocol
    commands: list[str]
    columns: list[Column]
    tuning: dict[str, Tuning]
    runs: list[Run]
