"""From runs to rows: means over seeds, intervals and paired comparisons."""

from dataclasses import dataclass

import numpy as np

from ..defenses import BASELINE
from ..presets import PRESETS
from ..results import CLEAN, WORST_CASE, Column, Results, Run
from ..statistics import Comparison, Interval, accuracy_interval, paired_difference


@dataclass(frozen=True)
class Measure:
    """A column of accuracies: one of a run's outcomes, on all its images or on the first few."""

    key: str
    title: str
    outcomes: str
    images: int | None = None


@dataclass(frozen=True)
class Row:
    runs: list[Run]  # One for each seed.
    results: Results

    @property
    def name(self) -> str:
        return self.runs[0].row

    @property
    def title(self) -> str:
        return self.runs[0].title

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def collapsed(self) -> str | None:
        """One collapsed seed marks the row, since a mean over the others would flatter it."""
        failed = [run for run in self.runs if run.collapsed]
        return "; ".join(f"seed {run.seed}: {run.collapsed}" for run in failed) or None

    @property
    def warnings(self) -> list[str]:
        """The first of each kind."""
        found = [warning for run in self.runs for warning in run.warnings]
        return list({text.partition(":")[0]: text for text in reversed(found)}.values())[::-1]

    @property
    def at_grid_edge(self) -> bool:
        tuning = self.results.tuning.get(self.name)
        return tuning is not None and tuning.at_grid_edge

    @property
    def published(self) -> float | None:
        preset = PRESETS.get(self.results.protocol.preset or "")
        return preset.published.get(self.name) if preset else None

    def outcomes(self, measure: Measure) -> np.ndarray | None:
        """Seeds × images."""
        if self.collapsed and (measure.outcomes != CLEAN or measure.images):
            return None
        table = np.stack([run.outcomes[measure.outcomes].unpacked() for run in self.runs])
        return table[:, : measure.images]

    def accuracy(self, measure: Measure) -> tuple[float, Interval] | None:
        table = self.outcomes(measure)
        return None if table is None else (float(table.mean()), accuracy_interval(table))

    def against_baseline(self, measure: Measure) -> Comparison | None:
        baseline = next((row for row in rows_of(self.results) if row.name == BASELINE), None)
        if baseline is None or self.name == BASELINE or self.collapsed or baseline.collapsed:
            return None
        shared = set(self.seeds) & set(baseline.seeds)
        if not shared:
            return None
        ours, theirs = (
            np.asarray(row.outcomes(measure))[[seed in shared for seed in row.seeds]]
            for row in (self, baseline)
        )
        return paired_difference(ours, theirs)


def rows_of(results: Results) -> list[Row]:
    groups: dict[str, list[Run]] = {}
    for run in results.runs:
        groups.setdefault(run.row, []).append(run)
    return [Row(sorted(runs, key=lambda run: run.seed), results) for runs in groups.values()]


def attack_columns(results: Results) -> list[Column]:
    """Those with a budget of their own come last."""
    return sorted(results.columns, key=lambda column: column.has_own_budget)


def measures_of(results: Results) -> list[Measure]:
    sizes = results.protocol.attacks
    counted, apart = [], []
    for column in attack_columns(results):
        measure = Measure(column.name, column.title, column.name)
        if column.has_own_budget:
            title = f"Clean, {column.title} sample"
            apart += [Measure(f"clean_{column.name}", title, CLEAN, sizes.jsma_images), measure]
        else:
            counted.append(measure)
    return [
        Measure(CLEAN, "Clean", CLEAN),
        Measure("clean_attacked", "Clean, sample", CLEAN, sizes.images),
        *counted,
        Measure(WORST_CASE, "Worst case", WORST_CASE),
        *apart,
    ]
