"""From runs to rows: means over seeds, intervals and paired comparisons."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...defenses import BASELINE, FINE_TUNED
from ...experiment import PRESETS, Regime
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
    """One row's runs, with their means over seeds, intervals and gains."""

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
        """Why any seed collapsed. That marks the row, as a mean over the rest would be biased."""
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
    def own_options(self) -> dict[str, Any]:
        return self.results.row_options.get(self.name, {})

    def has_own(self, part: str) -> bool:
        """Tell whether the row, or its starting point, has its own model or transform."""
        start = self.results.row_options.get(BASELINE, {}) if self.name.endswith(FINE_TUNED) else {}
        return part in self.own_options | start

    @property
    def options(self) -> list[str]:
        options = self.own_options
        return [f"options {', '.join(f'{k}={v}' for k, v in options.items())}."] if options else []

    @property
    def published(self) -> float | None:
        """The slides' figure, if this row has their preset, data and network."""
        protocol, settings = self.results.protocol, self.results.protocol.settings
        preset = PRESETS.get(settings.preset or "")
        if preset is None or self.is_given or self.has_own("model") or self.has_own("transform"):
            return None
        theirs = preset.options["dataset"], preset.options["model"]
        is_altered = settings.pretrained or has_altered_training_set(self.results)
        is_theirs = self.results.has_built_in_data and (protocol.dataset, settings.model) == theirs
        if is_altered or not is_theirs:
            return None
        return preset.published.get(self.name)

    def outcomes(self, measure: Measure) -> np.ndarray | None:
        """Return which images were classified correctly, as an array of seeds × images."""
        if self.collapsed and (measure.outcomes != CLEAN or measure.images):
            return None
        if any(measure.outcomes not in run.outcomes for run in self.runs):
            return None
        table = np.stack([run.outcomes[measure.outcomes].unpacked() for run in self.runs])
        return table[:, : measure.images]

    def mean(self, measure: Measure) -> float | None:
        table = self._weighted(measure)
        return None if table is None else float(table.mean())

    def by_seed(self, measure: Measure) -> np.ndarray | None:
        table = self._weighted(measure)
        return None if table is None else table.mean(axis=1)

    def accuracy(self, measure: Measure) -> tuple[float, Interval] | None:
        if (mean := self.mean(measure)) is None:
            return None
        table = np.asarray(self.outcomes(measure))
        return mean, accuracy_interval(table, self._weights(measure, table))

    def _weighted(self, measure: Measure) -> np.ndarray | None:
        table = self.outcomes(measure)
        if table is None or (measure.balanced and self.results.labels is None):
            return None
        weights = self._weights(measure, table)
        return table if weights is None else table * weights

    def _weights(self, measure: Measure, table: np.ndarray) -> np.ndarray | None:
        if not measure.balanced:
            return None
        return class_weights(np.asarray(self.results.labels)[: table.shape[1]])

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


def has_altered_training_set(results: Results) -> bool:
    return dict(Regime.of(results.protocol.settings)) != dict(Regime())


def attack_columns(results: Results) -> list[Column]:
    """Return the attacks' columns, with those that have a budget of their own last."""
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
