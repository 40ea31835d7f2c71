"""hardening.json. docs/formats.md describes it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy import stats
from torch import Tensor

from ..measures import Comparison, class_weights, paired_difference
from ..storage import Json, RecordFormat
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
        old, new = (float(one.double().mean()) for one in (before, after))
        return cls(len(before), old, new, paired_difference(after, before))

    @classmethod
    def balanced(cls, before: Tensor, after: Tensor, labels: Tensor) -> "Change":
        """With every class counting the same."""
        old, new = (one.numpy() * class_weights(labels) for one in (before, after))
        change = paired_difference(new, old)
        # The exact test counts every image alike, so this one is read off the interval.
        low, high = change.interval
        errors = stats.norm.ppf(0.975) * abs(high + low) / (high - low)
        change = replace(change, p_value=float(2 * stats.norm.sf(errors)))
        return cls(len(before), float(np.mean(old)), float(np.mean(new)), change)


@dataclass(frozen=True)
class ClassChange:
    name: str
    clean: Change
    worst_case: Change | None  # None if none of its images is among those that were attacked.


@dataclass(frozen=True)
class HardeningRecord:
    version: str  # Of the release that wrote it.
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


def _with_shares(plain: Json) -> Json:
    """In version 1, a candidate was the trained weights alone, at some epoch."""
    validation = plain["validation"]
    for one in filter(
        None, [validation["original"], validation["chosen"], *validation["candidates"]]
    ):
        one.setdefault("share", 1.0 if one.get("epoch") else 0.0)
    return plain


HARDENING_RECORD = RecordFormat(
    "hardening.json", "gccs-hardening", 3, HardeningRecord, _with_shares
)
