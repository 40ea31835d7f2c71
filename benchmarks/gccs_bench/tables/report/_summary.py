"""From runs to rows: means over seeds, intervals and paired comparisons."""

from dataclasses import dataclass

import numpy as np

from ...experiment import PRESETS
from ...measures import (
    Comparison,
    Interval,
    WarningRecord,
    accuracy_interval,
    class_weights,
    first_of_each_kind,
    paired_difference,
)
from .._records import CLEAN, WORST_CASE, Column, Results, Run


@dataclass(frozen=True)
class Measure:
    """A column of accuracies: one of a run's outcomes, on all its images or on the first few."""

    key: str
    title: str
    outcomes: str
    images: int | None = None
    balanced: bool = False  # The mean over the classes that those images have.
    beside_attack: bool = False  # The worst case at one attack's own budget.


WORST = Measure(WORST_CASE, "Worst case", WORST_CASE)


@dataclass(frozen=True)
class RowSummary:
    runs: list[Run]  # One for each seed.
    results: Results

    @property
    def name(self) -> str:
        return self.runs[0].row

    @property
    def title(self) -> str:
        return self.runs[0].title

    @property
    def label(self) -> str:
        """Its title, or its name where another row has the same title."""
        namesakes = {run.row for run in self.results.runs if run.title == self.title}
        return self.name if len(namesakes) > 1 else self.title

    @property
    def is_given(self) -> bool:
        return self.runs[0].is_given

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def collapsed(self) -> str | None:
        """One collapsed seed marks the row, since a mean over the others would flatter it."""
        failed = [run for run in self.runs if run.collapsed]
        return "; ".join(f"seed {run.seed}: {run.collapsed}" for run in failed) or None

    @property
    def warnings(self) -> list[WarningRecord]:
        return first_of_each_kind(warning for run in self.runs for warning in run.warnings)

    @property
    def at_grid_ends(self) -> list[str]:
        tuning = self.results.tuning.get(self.name)
        return tuning.at_grid_ends if tuning else []

    @property
    def notes(self) -> list[str]:
        """Why its figures may not be comparable with today's."""
        return [f"{text}." for text in dict.fromkeys(n for run in self.runs for n in run.notes)]

    @property
    def caveats(self) -> list[str]:
        """How its training differs from that of the other rows."""
        found = []
        for caveat in dict.fromkeys(run.caveat for run in self.runs if run.caveat):
            seeds = ", ".join(str(run.seed) for run in self.runs if run.caveat == caveat)
            found.append(f"seed {seeds}: {caveat}.")
        tuned = {
            name
            for name, tuning in self.results.tuning.items()
            if len({trial.weight_decay for trial in tuning.trials}) > 1
        }
        if tuned and self.runs[0].epochs and self.name not in tuned and not self.notes:
            found.append("its weight decay was given, where other rows had theirs tuned.")
        return found

    @property
    def options(self) -> list[str]:
        options = self.results.row_options.get(self.name)
        return [f"options {', '.join(f'{k}={v}' for k, v in options.items())}."] if options else []

    @property
    def published(self) -> float | None:
        preset = PRESETS.get(self.results.protocol.settings.preset or "")
        return preset.published.get(self.name) if preset else None

    def outcomes(self, measure: Measure) -> np.ndarray | None:
        """Seeds × images."""
        if self.collapsed and (measure.outcomes != CLEAN or measure.images):
            return None
        if any(measure.outcomes not in run.outcomes for run in self.runs):
            return None
        table = np.stack([run.outcomes[measure.outcomes].unpacked() for run in self.runs])
        return table[:, : measure.images]

    def accuracy(self, measure: Measure) -> tuple[float, Interval] | None:
        table = self.outcomes(measure)
        if table is None or (measure.balanced and self.results.labels is None):
            return None
        if not measure.balanced:
            return float(table.mean()), accuracy_interval(table)
        weights = class_weights(np.asarray(self.results.labels)[: table.shape[1]])
        return float((table * weights).mean()), accuracy_interval(table, weights)

    @property
    def paired_seeds(self) -> int:
        """How many seeds its gain rests on."""
        baseline = self._baseline()
        return 0 if baseline is None else len(set(self.seeds) & set(baseline.seeds))

    def against_baseline(self, measure: Measure) -> Comparison | None:
        if (baseline := self._baseline()) is None or not self.paired_seeds:
            return None
        shared = set(self.seeds) & set(baseline.seeds)
        ours, theirs = (
            np.asarray(row.outcomes(measure))[[seed in shared for seed in row.seeds]]
            for row in (self, baseline)
        )
        return paired_difference(ours, theirs)

    def _baseline(self) -> "RowSummary | None":
        name = self.results.gain_over
        baseline = next((row for row in rows_of(self.results) if row.name == name), None)
        if baseline is None or self.name == name or self.collapsed or baseline.collapsed:
            return None
        return baseline


def rows_of(results: Results) -> list[RowSummary]:
    groups: dict[str, list[Run]] = {}
    for run in results.runs:
        groups.setdefault(run.row, []).append(run)
    return [RowSummary(sorted(runs, key=lambda run: run.seed), results) for runs in groups.values()]


def attack_columns(results: Results) -> list[Column]:
    """Those with a budget of their own come last."""
    return sorted(results.columns, key=lambda column: column.has_own_budget)


def measures_of(results: Results) -> list[Measure]:
    sizes = results.protocol.settings
    counted, apart = [], []
    for column in attack_columns(results):
        measure = Measure(column.name, column.title, column.name)
        if column.has_own_budget:
            title = f"Clean, {column.title} sample"
            apart += [Measure(f"clean_{column.name}", title, CLEAN, sizes.jsma_images), measure]
            key = column.worst_case
            apart.append(Measure(key, f"Worst case, {column.norm}", key, beside_attack=True))
        else:
            counted.append(measure)
    return [
        Measure(CLEAN, "Clean", CLEAN),
        Measure("balanced_clean", "Clean, balanced", CLEAN, balanced=True),
        Measure("clean_attacked", "Clean, sample", CLEAN, sizes.attack_images),
        *counted,
        WORST,
        Measure("balanced_worst_case", "Worst case, balanced", WORST_CASE, balanced=True),
        *apart,
    ]
