"""Rows that end at different clean accuracies, compared along their curves over training eps."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from ..results import Results, Trial, Tuning


def eps_curves(results: Results) -> dict[str, list[Trial]]:
    """For each row whose eps was a stage: that stage's trials, by rising eps."""
    curves = {name: _eps_stage(tuning) for name, tuning in results.tuning.items()}
    return {name: trials for name, trials in curves.items() if len(trials) > 1}


def at_equal_clean(curves: dict[str, list[Trial]]) -> tuple[float, dict[str, float]]:
    """A clean accuracy that the most curves reach, and the worst case of each of them there."""
    cleans = ([trial.clean for trial in trials] for trials in curves.values())
    spans = [(min(clean), max(clean)) for clean in cleans]
    ends = {start: [high for low, high in spans if low <= start <= high] for start, _ in spans}
    start = max(ends, key=lambda one: len(ends[one]))
    level = (start + min(ends[start])) / 2
    chords = {name: list(_chords(trials, level)) for name, trials in curves.items()}
    return level, {name: max(found) for name, found in chords.items() if found}


def _chords(trials: list[Trial], level: float) -> Iterator[float]:
    """A random choice between two models attains any point between them."""
    for low, high in product(trials, repeat=2):
        if low.clean <= level <= high.clean:
            ends = [low.clean, high.clean], [low.worst_case, high.worst_case]
            yield float(np.interp(level, *ends))


def _eps_stage(tuning: Tuning) -> list[Trial]:
    groups = defaultdict(list)
    for trial in tuning.trials:
        if not trial.collapsed:
            groups[trial.setting, trial.weight_decay, trial.learning_rate].append(trial)
    stage: list[Trial] = max([[], *groups.values()], key=len)
    return sorted(stage, key=lambda one: one.eps_factor or 0)
