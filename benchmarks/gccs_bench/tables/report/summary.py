"""From runs to rows: means over seeds, paired comparisons, and what they show in plain words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...defenses.defense import RowNetwork
from ...measures import (
    Comparison,
    Interval,
    WarningRecord,
    accuracy_interval,
    class_weights,
    first_of_each_kind,
    paired_difference,
)
from ...options.presets import PRESETS
from ...options.sections import Regime
from ..records import CLEAN, WORST_CASE, Results, Run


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
    def label(self) -> str:
        """Its title, or its name where another row has the same title."""
        title = self.runs[0].title
        namesakes = {run.row for run in self.results.runs if run.title == title}
        return self.name if len(namesakes) > 1 else title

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
            found.append("its weight decay was given, where other defenses had theirs tuned.")
        return found

    @property
    def own_options(self) -> dict[str, Any]:
        return self.results.row_options.get(self.name, {})

    @property
    def network(self) -> RowNetwork:
        return self.results.network_of(self.name)

    @property
    def published(self) -> float | None:
        """The slides' figure, if this row has their preset, data and network."""
        protocol, settings = self.results.protocol, self.results.protocol.settings
        preset = PRESETS.get(settings.preset or "")
        if preset is None or self.is_given or self.network.model or self.network.transform:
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
        if measure.balanced and self.results.labels is None:
            return None
        table = np.stack([run.outcomes[measure.outcomes].unpacked() for run in self.runs])
        return table[:, : measure.images]

    def weighted_outcomes(self, measure: Measure) -> np.ndarray | None:
        """Return the outcomes, with each class's weight applied if the measure is balanced."""
        table = self.outcomes(measure)
        if table is None or (weights := self._weights(measure, table)) is None:
            return table
        return table * weights

    def mean(self, measure: Measure) -> float | None:
        table = self.weighted_outcomes(measure)
        return None if table is None else float(table.mean())

    def accuracy(self, measure: Measure) -> tuple[float, Interval] | None:
        if (mean := self.mean(measure)) is None:
            return None
        table = np.asarray(self.outcomes(measure))
        return mean, accuracy_interval(table, self._weights(measure, table))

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


def measures_of(results: Results) -> list[Measure]:
    """Return every column of accuracies. The attacks with a budget of their own come last."""
    sizes = results.protocol.settings
    counted, apart = [], []
    for column in results.columns:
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


# These warnings concern the libraries' attacks, and the robust accuracy already allows for them.
_ANSWERED = ("stock PGD misleads", "saturated softmax")


def findings(results: Results) -> list[str]:
    """Return the main findings at the first budget. A gain must hold across seeds to be named."""
    if not results.runs:
        return [
            "These figures are optimistic, since the trials were selected on these images. Without "
            "--tune-only, the same command goes on to the test images."
        ]
    rows = rows_of(results)
    robust = {row.name: mean for row in rows if (mean := row.mean(WORST)) is not None}
    if not robust:
        return []
    best, threat = max(robust.values()), results.protocol.threat
    if not best:
        return [f"The attacks succeed on every image at {threat}, so try a smaller --eps."]
    first = f"The robust accuracy (“Worst case”) at {threat} is {best:.1%}."
    if len(robust) > 1:
        leaders = _named([row for row in rows if robust.get(row.name) == best])
        first = (
            f"The highest robust accuracy (“Worst case”) at {threat} is {best:.1%}, for {leaders}."
        )
    return [first, *_on_gains(rows, results)]


def actions(results: Results) -> list[str]:
    """Return the warnings that the reader should act on."""
    found = []
    if results.earlier_tuning:
        found.append(
            f"An earlier release tuned these defenses: {results.earlier_tuning}. So a gain may not "
            "be a fair comparison. Repeat its gccs table command to measure them again."
        )
    rows = rows_of(results)
    found += [f"{row.label} collapsed ({row.collapsed})." for row in rows if row.collapsed]
    found += results.data_warnings
    for warning, doubted in doubts(results).items():
        found.append(f"{warning.kind} in {_named(doubted)}: {warning.detail}")
    return [*found, *_on_caveats(rows)]


def _on_gains(rows: list[RowSummary], results: Results) -> Iterator[str]:
    gains = [(row, *gain.interval) for row in rows if (gain := row.against_baseline(WORST))]
    if not gains:
        return
    repeated = [(row, low, high) for row, low, high in gains if row.paired_seeds > 1]
    if not repeated:
        yield (
            "With one seed, a gain may be noise from training, so run --seeds 3 before you "
            "quote one."
        )
        return
    groups = {
        "ahead": [row for row, low, _ in repeated if low > 0],
        "behind": [row for row, _, high in repeated if high < 0],
        "within noise": [row for row, low, high in repeated if low <= 0 <= high],
    }
    clauses = [
        f"{_named(group)} {'is' if len(group) == 1 else 'are'} {verdict}"
        for verdict, group in groups.items()
        if group
    ]
    yield f"Against {results.gain_over}, allowing for seeds and images: {'; '.join(clauses)}."


def doubts(results: Results) -> dict[WarningRecord, list[RowSummary]]:
    """Return the first warning of each kind, with the rows whose robust accuracy it doubts."""
    first: dict[str, WarningRecord] = {}
    doubted: dict[str, dict[str, RowSummary]] = defaultdict(dict)
    for row in (row for view in results.by_eps() for row in rows_of(view)):
        for run in row.runs:
            for warning in run.warnings:
                if warning.kind not in (*_ANSWERED, *run.warned_at_own_budget):
                    first.setdefault(warning.kind, warning)
                    doubted[warning.kind][row.name] = row
    return {first[kind]: list(rows.values()) for kind, rows in doubted.items()}


def _on_caveats(rows: list[RowSummary]) -> Iterator[str]:
    by_text = defaultdict(list)
    for row in rows:
        for text in (*row.notes, *row.caveats):
            by_text[text].append(row)
    for text, concerned in by_text.items():
        whose = "Every row" if 1 < len(concerned) == len(rows) else _named(concerned)
        yield f"{whose}: {text}"


def _named(rows: Sequence[RowSummary]) -> str:
    """Join the rows' labels in a phrase, and quote those that have commas of their own."""
    labels = [f"“{row.label}”" if "," in row.label and rows[1:] else row.label for row in rows]
    if len(labels) == 1:
        return labels[0]
    return f"{', '.join(labels[:-1])} and {labels[-1]}"
