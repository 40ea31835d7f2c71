"""95% intervals on accuracies, and on the difference of two on the same images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Interval = tuple[float, float]


@dataclass(frozen=True)
class Comparison:
    """One accuracy minus another, as fractions, with a 95% interval and a two-sided p-value."""

    difference: float
    interval: Interval
    p_value: float


def in_points(change: Comparison) -> str:
    low, high = (100 * end for end in change.interval)
    return f"{100 * change.difference:+.1f} ({_signed(low)} to {_signed(high)})"


def _signed(end: float) -> str:
    """An interval's end is never rounded to zero, since verdicts rest on its side."""
    return f"{end:+.1g}" if 0 < abs(end) < 0.05 else f"{end:+.1f}"


def class_weights(labels: ArrayLike) -> np.ndarray:
    """A weight for each image, with a mean of 1, under which every class counts the same."""
    _, classes, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    return len(classes) / (len(counts) * counts[classes])


def accuracy_interval(outcomes: ArrayLike, weights: np.ndarray | None = None) -> Interval:
    """`outcomes` has a 0 or 1 for each image, in one row for each seed.

    Wilson's interval covers the choice of images; the seeds' spread widens it. Weighted images
    count as fewer: Kish's effective number.
    """
    table = np.atleast_2d(np.asarray(outcomes, dtype=float))
    images = table.shape[1]
    if weights is not None:
        table, images = table * weights, round(images / float(np.square(weights).mean()))
    mean = float(table.mean())
    low, high = stats.binomtest(round(mean * images), images).proportion_ci(method="wilson")
    spread = _seed_half_width(table)
    below, above = np.hypot(mean - low, spread), np.hypot(high - mean, spread)
    return max(0.0, float(mean - below)), min(1.0, float(mean + above))


def paired_difference(first: ArrayLike, second: ArrayLike) -> Comparison:
    """Both are laid out as for `accuracy_interval`, with the same images and seeds."""
    gaps = np.atleast_2d(np.asarray(first, dtype=float) - np.asarray(second, dtype=float))
    difference = float(gaps.mean())
    # Agresti and Min's half an image in each cell, which keeps the width above zero.
    by_image, size = gaps.mean(axis=0), gaps.shape[1] + 2
    centre = by_image.sum() / size
    variance = ((np.square(by_image).sum() + 1) / size - centre**2) / size
    half_width = float(np.hypot(stats.norm.ppf(0.975) * variance**0.5, _seed_half_width(gaps)))
    interval = max(-1.0, float(centre - half_width)), min(1.0, float(centre + half_width))
    if len(gaps) == 1:  # McNemar's exact test.
        wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
        p_value = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1.0
    else:
        p_value = 2 * stats.norm.sf(abs(centre) / half_width * stats.norm.ppf(0.975))
    return Comparison(difference, interval, float(p_value))


def _seed_half_width(table: np.ndarray) -> float:
    if len(table) == 1:
        return 0.0
    return float(stats.t.ppf(0.975, len(table) - 1) * stats.sem(table.mean(axis=1)))
