"""Confidence intervals, paired comparisons, budgets and warnings for the reported accuracies."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy  # It loads scipy.stats, which takes half a second, only when that is first used.
from numpy.typing import ArrayLike
from pydantic_core import core_schema

from gccs_plugin.adversarial.norms import NORMS, Norm

Interval = tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """Holds a difference of two accuracies, as a fraction, with its 95% interval and p-value.

    The p-value is two-sided.
    """

    difference: float
    interval: Interval
    p_value: float


def in_points(change: Comparison) -> str:
    """Write a difference and its interval in percentage points."""
    low, high = (100 * end for end in change.interval)
    return f"{100 * change.difference:+.1f} ({_signed(low)} to {_signed(high)})"


def _signed(end: float) -> str:
    """Write an interval's end without rounding it to zero, since verdicts rest on its sign."""
    return f"{end:+.1g}" if 0 < abs(end) < 0.05 else f"{end:+.1f}"


def class_weights(labels: ArrayLike) -> np.ndarray:
    """Return a weight for each image, with a mean of 1, under which all classes count the same."""
    _, classes, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    return len(classes) / (len(counts) * counts[classes])


def accuracy_interval(outcomes: ArrayLike, weights: np.ndarray | None = None) -> Interval:
    """Return a 95% confidence interval for an accuracy.

    `outcomes` has a 0 or 1 for each image, in one row for each seed. Wilson's interval covers the
    choice of images, and the spread over the seeds widens it. With `weights`, the number of images
    is Kish's effective sample size.
    """
    table = np.atleast_2d(np.asarray(outcomes, dtype=float))
    images = table.shape[1]
    if weights is not None:
        table, images = table * weights, round(images / float(np.square(weights).mean()))
    mean = float(table.mean())
    low, high = _wilson_interval(round(mean * images), images)
    spread = _seed_half_width(table)
    below, above = np.hypot(mean - low, spread), np.hypot(high - mean, spread)
    return max(0.0, float(mean - below)), min(1.0, float(mean + above))


def _wilson_interval(right: int, images: int) -> Interval:
    """Return Wilson's interval in Newcombe's form, which spares the import of scipy.stats."""
    accuracy, z = right / images, float(scipy.special.ndtri(0.975))
    denominator = 2 * (images + z**2)
    centre = (2 * images * accuracy + z**2) / denominator
    half_width = z / denominator * math.sqrt(4 * images * accuracy * (1 - accuracy) + z**2)
    return centre - half_width if right > 0 else 0.0, centre + half_width if right < images else 1.0


def paired_difference(first: ArrayLike, second: ArrayLike, confidence: float = 0.95) -> Comparison:
    """Return the accuracy of `first` minus that of `second`, on the same images and seeds.

    Each has a 0 or 1 for each image, in one row for each seed.
    """
    quantile = (1 + confidence) / 2
    gaps = np.atleast_2d(np.asarray(first, dtype=float) - np.asarray(second, dtype=float))
    difference = float(gaps.mean())
    # As in Agresti and Min (2005), each cell of the 2×2 table gets half an image more, which keeps
    # the interval's width above zero.
    by_image, size = gaps.mean(axis=0), gaps.shape[1] + 2
    centre = by_image.sum() / size
    variance = ((np.square(by_image).sum() + 1) / size - centre**2) / size
    over_images = scipy.stats.norm.ppf(quantile) * variance**0.5
    half_width = float(np.hypot(over_images, _seed_half_width(gaps, quantile)))
    interval = max(-1.0, float(centre - half_width)), min(1.0, float(centre + half_width))
    if len(gaps) == 1:  # With one seed, this is McNemar's exact test.
        wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
        p_value = scipy.stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    else:
        p_value = 2 * scipy.stats.norm.sf(abs(centre) / half_width * scipy.stats.norm.ppf(quantile))
    return Comparison(difference, interval, float(p_value))


def _seed_half_width(table: np.ndarray, quantile: float = 0.975) -> float:
    if len(table) == 1:
        return 0.0
    return float(scipy.stats.t.ppf(quantile, len(table) - 1) * scipy.stats.sem(table.mean(axis=1)))


LEVELS = 255  # Small budgets are quoted in the levels of a byte.


def eps_text(eps: float) -> str:
    """Write a budget as a person would have typed it: 0.2, 2/255 or 0.5/255."""
    if _is_short(eps * LEVELS) and not _is_short(eps):
        return f"{eps * LEVELS:g}/{LEVELS}"
    return f"{eps:g}"


def budget_text(norm: str, eps: float) -> str:
    """Write a budget with its norm, such as "L∞ 2/255"."""
    return f"{NORMS[norm].symbol} {eps_text(eps)}"


def _is_short(number: float) -> bool:
    # A budget may have been through a float32 tensor.
    return math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-7)


def check_budgets(given: Sequence[float] | None, norm: Norm, flag: str = "--eps") -> None:
    """Refuse budgets that are invalid in this norm, or absent where it has no default."""
    if given is None and not norm.has_usual_eps:
        raise ValueError(f"--norm {norm.name} needs --eps, such as {norm.example_eps:g}.")
    for eps in given or []:
        if eps >= norm.largest_eps:
            raise ValueError(
                f"{flag} {eps:g} covers the whole [0, 1] range of a pixel. "
                f"Did you mean {eps:g}/255?"
            )
        norm.checked(eps)


class WarningRecord(str):
    """Holds a warning. It is also the text "kind: detail", as it is printed and stored."""

    kind: str
    detail: str

    def __new__(cls, kind: str, detail: str) -> Self:
        record = super().__new__(cls, f"{kind}: {detail}")
        record.kind, record.detail = kind, detail
        return record

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.kind, self.detail

    @classmethod
    def from_text(cls, text: str) -> Self:
        kind, _, detail = text.partition(": ")
        return cls(kind, detail)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls.from_text, core_schema.str_schema())


def first_of_each_kind(warnings: Iterable[WarningRecord]) -> list[WarningRecord]:
    by_kind: dict[str, WarningRecord] = {}
    for warning in warnings:
        by_kind.setdefault(warning.kind, warning)
    return list(by_kind.values())
