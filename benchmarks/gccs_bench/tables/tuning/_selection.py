"""Selecting each row's hyperparameters, at comparable points of the trade-off with accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from .._records import Trial

# The floor lies this far below the least accurate row's best clean accuracy. Without a floor, a
# weight decay so strong that the network forgets whole classes can win.
CLEAN_TOLERANCE = 0.05
# Above the floor, robust accuracy decides. This weight on clean accuracy keeps noise in the robust
# accuracy from costing much of it.
CLEAN_WEIGHT = 0.25


def clean_floor(rows: Iterable[Sequence[Trial]]) -> float:
    """Return the minimum clean accuracy of a selected trial, which every row can reach.

    A row whose every trial collapsed is left out.
    """
    sound = ([trial.clean for trial in trials if not trial.collapsed] for trials in rows)
    best = min((max(accuracies) for accuracies in sound if accuracies), default=0)
    return round(max(0, best - CLEAN_TOLERANCE), 4)


def select(
    rows: Mapping[str, Sequence[Trial]], floor: float, settled: Iterable[Trial] = ()
) -> dict[str, Trial]:
    """Return each row's best trial. `settled` has the selected trials of the other rows.

    The floor can fall between two rows at the same learning rate and weight decay, and so open a
    gap that says nothing about the defenses. A row may therefore go a little below the floor at the
    values that a more robust row selected.
    """
    first = {name: _best_above(floor, trials) for name, trials in rows.items()}
    everyone = [*first.values(), *settled]
    return {
        name: max([own, *_following(own, rows[name], everyone, floor)], key=_score)
        for name, own in first.items()
    }


def _best_above(floor: float, trials: Sequence[Trial]) -> Trial:
    sound = [trial for trial in trials if not trial.collapsed] or trials
    least = min(floor, max(trial.clean for trial in sound))
    return max((trial for trial in sound if trial.clean >= least), key=_score)


def _following(
    own: Trial, trials: Sequence[Trial], selected: Iterable[Trial], floor: float
) -> list[Trial]:
    leaders = (leader for leader in selected if (leader.worst_case or 0) > (own.worst_case or 0))
    theirs = {
        replace(
            own.hyperparameters,
            learning_rate=leader.learning_rate,
            weight_decay=leader.weight_decay,
        )
        for leader in leaders
    }
    near = (trial for trial in trials if trial.clean >= floor - CLEAN_TOLERANCE)
    return [trial for trial in near if trial.hyperparameters in theirs and not trial.collapsed]


def _score(trial: Trial) -> float:
    return (trial.worst_case or 0) + CLEAN_WEIGHT * trial.clean
