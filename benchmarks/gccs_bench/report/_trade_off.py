"""Rows that end at different clean accuracies, compared along their curves over training eps."""

from collections import defaultdict
from statistics import median

import numpy as np

from ..results import Results, Trial, Tuning


def eps_curves(results: Results) -> dict[str, list[Trial]]:
    """For each row whose eps was a stage: that stage's trials, by rising eps."""
    curves = {name: _eps_stage(tuning) for name, tuning in results.tuning.items()}
    return {name: trials for name, trials in curves.items() if len(trials) > 1}


def at_equal_clean(curves: dict[str, list[Trial]]) -> tuple[float, dict[str, float]]:
    """A clean accuracy amid the curves, and the worst case there of each curve that reaches it."""
    cleans = [[trial.clean for trial in trials] for trials in curves.values()]
    low, high = max(map(min, cleans)), min(map(max, cleans))
    level = (low + high) / 2 if low <= high else median(map(median, cleans))
    worst = {}
    for name, trials in curves.items():
        clean, robust = zip(*sorted((one.clean, one.worst_case) for one in trials), strict=True)
        if clean[0] <= level <= clean[-1]:
            worst[name] = float(np.interp(level, clean, robust))
    return level, worst


def _eps_stage(tuning: Tuning) -> list[Trial]:
    groups = defaultdict(list)
    for trial in tuning.trials:
        if not trial.collapsed:
            groups[trial.setting, trial.weight_decay, trial.learning_rate].append(trial)
    stage: list[Trial] = max([[], *groups.values()], key=len)
    return sorted(stage, key=lambda one: one.eps_factor or 0)
