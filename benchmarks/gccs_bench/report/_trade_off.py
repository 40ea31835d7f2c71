"""Rows that end at different clean accuracies, compared along their curves over training eps."""

from collections import defaultdict
from itertools import product

import numpy as np

from ..results import Results, Trial, Tuning


def eps_curves(results: Results) -> dict[str, list[Trial]]:
    """For each row whose eps was a stage: that stage's trials, by rising eps."""
    curves = {name: _eps_stage(tuning) for name, tuning in results.tuning.items()}
    return {name: trials for name, trials in curves.items() if len(trials) > 1}


def at_least(clean: float, curve: list[Trial]) -> float | None:
    """The best worst case with that clean accuracy or more, if the curve has any.

    A random choice between two models attains any point between them.
    """
    found = [trial.worst_case for trial in curve if trial.clean >= clean]
    for low, high in product(curve, repeat=2):
        if low.clean < clean < high.clean:
            ends = [low.clean, high.clean], [low.worst_case, high.worst_case]
            found.append(float(np.interp(clean, *ends)))
    return max(found, default=None)


def _eps_stage(tuning: Tuning) -> list[Trial]:
    groups = defaultdict(list)
    for trial in tuning.trials:
        if not trial.collapsed:
            groups[trial.setting, trial.weight_decay, trial.learning_rate].append(trial)
    stage: list[Trial] = max([[], *groups.values()], key=len)
    return sorted(stage, key=lambda one: one.eps_factor or 0)
