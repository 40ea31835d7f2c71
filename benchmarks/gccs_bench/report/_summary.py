"""From runs to rows: means over seeds, intervals and paired comparisons."""

from dataclasses import dataclass

import numpy as np

from ..presets import PRESETS
from ..results import AUDIT_VERSION, CLEAN, WORST_CASE, Column, Results, Run
from ..statistics import Comparison, Interval, accuracy_interval, class_weights, paired_difference


@dataclass(frozen=True)
class Measure:
    """A column of accuracies: one of a run's outcomes, on all its images or on the first few."""

    key: str
    title: str
    outcomes: str
    images: int | None = None
    balanced: bool = False  # The mean over the classes that those images have.
    beside_attack: bool = False  # The worst case at one attack's own budget.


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
    def at_grid_ends(self) -> list[str]:
        tuning = self.results.tuning.get(self.name)
        return tuning.at_grid_ends if tuning else []

    @property
    def is_old(self) -> bool:
        return self.name in self.results.old_rows

    @property
    def has_old_audit(self) -> bool:
        return any(run.audit_version < AUDIT_VERSION and not run.collapsed for run in self.runs)

    @property
    def caveats(self) -> list[str]:
        """How its training differs from that of the other rows."""
        found = []
        for caveat in dict.fromkeys(run.caveat for run in self.runs if run.caveat):
            seeds = ", ".join(str(run.seed) for run in self.runs if run.caveat == caveat)
            found.append(f"seed {seeds}: {caveat}.")
        if options := self.results.row_options.get(self.name):
            found.append(f"options {', '.join(f'{k}={v}' for k, v in options.items())}.")
        tuning = self.results.tuning.get(self.name)
        decays = {trial.weight_decay for trial in tuning.trials} if tuning else set()
        others = ({t.weight_decay for t in one.trials} for one in self.results.tuning.values())
        if (
            self.runs[0].epochs
            and not self.is_old
            and len(decays) < 2 <= max(map(len, others), default=0)
        ):
            found.append("its weight decay was given, where other rows had theirs tuned.")
        return found

    @property
    def published(self) -> float | None:
        preset = PRESETS.get(self.results.protocol.preset or "")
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

    def against_baseline(self, measure: Measure) -> Comparison | None:
        name = self.results.gain_over
        baseline = next((row for row in rows_of(self.results) if row.name == name), None)
        if baseline is None or self.name == name or self.collapsed or baseline.collapsed:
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
            key = column.worst_case
            apart.append(Measure(key, f"Worst case, {column.norm}", key, beside_attack=True))
        else:
            counted.append(measure)
    return [
        Measure(CLEAN, "Clean", CLEAN),
        Measure("balanced_clean", "Clean, balanced", CLEAN, balanced=True),
        Measure("clean_attacked", "Clean, sample", CLEAN, sizes.images),
        *counted,
        Measure(WORST_CASE, "Worst case", WORST_CASE),
        Measure("balanced_worst_case", "Worst case, balanced", WORST_CASE, balanced=True),
        *apart,
    ]
