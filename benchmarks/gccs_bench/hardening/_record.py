"""The contents of hardening.json, which docs/formats.md describes."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy
from torch import Tensor

from ..measures import Comparison, class_weights, paired_difference
from ..storage import RecordFormat
from ._selection import Selection


@dataclass(frozen=True)
class Change:
    """One accuracy before and after, on the same images."""

    images: int
    before: float
    after: float
    change: Comparison

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> "Change":
        old, new = (float(right.double().mean()) for right in (before, after))
        return cls(len(before), old, new, paired_difference(after, before))

    @classmethod
    def balanced(cls, before: Tensor, after: Tensor, labels: Tensor) -> "Change":
        """Compare the balanced accuracies, in which every class counts the same."""
        old, new = (right.numpy() * class_weights(labels) for right in (before, after))
        change = paired_difference(new, old)
        # The exact test counts every image alike, so this one is read off the interval.
        low, high = change.interval
        errors = scipy.stats.norm.ppf(0.975) * abs(high + low) / (high - low)
        change = replace(change, p_value=float(2 * scipy.stats.norm.sf(errors)))
        return cls(len(before), float(np.mean(old)), float(np.mean(new)), change)


@dataclass(frozen=True)
class ClassChange:
    name: str
    clean: Change
    worst_case: Change | None  # This is None if none of its images was attacked.


@dataclass(frozen=True)
class HardeningRecord:
    version: str  # This is the release that wrote the file.
    model: str
    norm: str
    eps: float
    max_clean_drop: float
    failure: str | None
    test: dict[str, Change | None]
    validation: Selection
    settings: dict[str, Any]
    notes: list[str]
    classes: list[ClassChange] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    uncertainty: str | None = None


HARDENING_RECORD = RecordFormat("hardening.json", "gccs-hardening", 4, HardeningRecord)
