"""Rows that end at different clean accuracies, compared along their curves over training eps."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

import numpy as np

from .._records import Results, Trial, Tuning

Point = tuple[float, float]  # Clean and worst-case accuracy.


def points(trials: Iterable[Trial]) -> list[Point]:
    return [(one.clean, one.worst_case) for one in trials if one.worst_case is not None]


def eps_curves(results: Results) -> dict[str, list[Point]]:
    """For each row whose eps was a stage: that stage's trials, by rising eps."""
    curves = {name: points(_eps_stage(tuning)) for name, tuning in results.tuning.items()}
    return {name: curve for name, curve in curves.items() if len(curve) > 1}


def at_least(clean: float, curve: list[Point]) -> float | None:
    """The best worst case with that clean accuracy or more, if the curve has any.

    A random choice between two models attains any point between them.
    """
    found = [worst for accuracy, worst in curve if accuracy >= clean]
    for (low, at_low), (high, at_high) in product(curve, repeat=2):
        if low < clean < high:
            found.append(float(np.interp(clean, [low, high], [at_low, at_high])))
    return max(found, default=None)


def _eps_stage(tuning: Tuning) -> list[Trial]:
    groups = defaultdict(list)
    for trial in tuning.trials:
        if not trial.collapsed:
            groups[trial.setting, trial.weight_decay, trial.learning_rate].append(trial)
    stage: list[Trial] = max([[], *groups.values()], key=len)
    return sorted(stage, key=lambda one: one.eps_factor or 0)
