"""From runs to rows: means over seeds, intervals and paired comparisons."""

from dataclasses import dataclass

import numpy as np

from .._defenses import BASELINE
from .._presets import PRESETS
from .._results import Json, unpack
from .._statistics import Comparison, Interval, accuracy_interval, paired_difference

ATTACK_TITLES = {"pgd": "PGD", "tgsm": "TGSM", "autoattack": "AutoAttack", "jsma": "JSMA"}


@dataclass(frozen=True)
class Row:
    runs: list[Json]  # One for each seed.
    results: Json

    @property
    def name(self) -> str:
        return self.runs[0]["row"]

    @property
    def title(self) -> str:
        return self.runs[0]["title"]

    @property
    def seeds(self) -> list[int]:
        return [run["seed"] for run in self.runs]

    @property
    def collapsed(self) -> str | None:
        """One collapsed seed marks the row, since a mean over the others would flatter it."""
        failed = [run for run in self.runs if run["collapsed"]]
        return "; ".join(f"seed {run['seed']}: {run['collapsed']}" for run in failed) or None

    @property
    def warnings(self) -> list[str]:
        """The first of each kind."""
        found = [warning for run in self.runs for warning in run["warnings"]]
        return list({text.partition(":")[0]: text for text in reversed(found)}.values())[::-1]

    @property
    def at_grid_edge(self) -> bool:
        tuning = self.results["tuning"].get(self.name)
        if not tuning or tuning["pick"] == 0:  # No setting lies below zero.
            return False
        return tuning["pick"] in (tuning["trials"][0]["setting"], tuning["trials"][-1]["setting"])

    @property
    def published(self) -> float | None:
        preset = PRESETS.get(self.results["protocol"]["preset"])
        return preset.published.get(self.name) if preset else None

    def outcomes(self, column: str) -> np.ndarray | None:
        """Seeds × images. `clean_attacked` and `clean_jsma` are clean, on those samples."""
        attacks = self.results["protocol"]["attacks"]
        sizes = {"clean_attacked": attacks["images"], "clean_jsma": attacks["jsma_images"]}
        stored = "clean" if column in sizes else column
        if self.collapsed and column != "clean":
            return None
        table = np.stack([unpack(run["outcomes"][stored]) for run in self.runs])
        return table[:, : sizes.get(column)]

    def accuracy(self, column: str) -> tuple[float, Interval] | None:
        table = self.outcomes(column)
        return None if table is None else (float(table.mean()), accuracy_interval(table))

    def against_baseline(self, column: str) -> Comparison | None:
        baseline = next((row for row in rows_of(self.results) if row.name == BASELINE), None)
        if baseline is None or self.name == BASELINE or self.collapsed or baseline.collapsed:
            return None
        shared = set(self.seeds) & set(baseline.seeds)
        if not shared:
            return None
        ours, theirs = (
            np.asarray(row.outcomes(column))[[seed in shared for seed in row.seeds]]
            for row in (self, baseline)
        )
        return paired_difference(ours, theirs)


def rows_of(results: Json) -> list[Row]:
    groups: dict[str, list[Json]] = {}
    for run in results["runs"]:
        groups.setdefault(run["row"], []).append(run)
    return [Row(sorted(runs, key=lambda run: run["seed"]), results) for runs in groups.values()]


def columns_of(results: Json) -> dict[str, str]:
    """Each accuracy column's key and title. JSMA has another budget, so it comes last."""
    stock = results["protocol"]["attacks"]["stock"]
    columns = {"clean": "Clean", "clean_attacked": "Clean, sample"}
    columns |= {name: ATTACK_TITLES[name] for name in ATTACK_TITLES if name in stock}
    columns["worst_case"] = "Worst case"
    if columns.pop("jsma", None):
        columns |= {"clean_jsma": "Clean, JSMA sample", "jsma": "JSMA"}
    return columns
