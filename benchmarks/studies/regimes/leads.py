"""GCCS's lead over each other row of a table, printed and plotted."""

from collections.abc import Iterable
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gccs_bench.report import STYLE, encoded
from gccs_bench.results import CLEAN, WORST_CASE, Results
from gccs_bench.statistics import Comparison, paired_difference

from ..records import print_table, signed
from ..sources import TITLES

# By data set and number of training images.
Tables = dict[tuple[str, int], Results]

_COLUMNS = {WORST_CASE: "Worst case", CLEAN: "Clean"}


def gccs_row(rows: Iterable[str]) -> str:
    """The first, which is GCCS's pick."""
    return next(row for row in rows if row.startswith("gccs"))


def outcomes(results: Results, row: str, column: str) -> dict[int, np.ndarray]:
    """By seed."""
    return {run.seed: run.outcomes[column].unpacked() for run in results.runs if run.row == row}


def lead(results: Results, ours: str, theirs: str, column: str) -> Comparison:
    sides = [outcomes(results, row, column) for row in (ours, theirs)]
    seeds = sorted(sides[0].keys() & sides[1].keys())
    return paired_difference(*([side[seed] for seed in seeds] for side in sides))


def summarise(tables: Tables) -> None:
    for (dataset, size), results in tables.items():
        rows = list(dict.fromkeys(run.row for run in results.runs))
        print(f"{TITLES[dataset]}, {size:,} training images. Brackets are 95% intervals.\n")
        lines = []
        for row in rows:
            line: dict[str, object] = {"Row": row, "Seeds": len(outcomes(results, row, CLEAN))}
            for column, title in _COLUMNS.items():
                line[title] = f"{100 * np.mean([*outcomes(results, row, column).values()]):.1f}"
                for ours in (name for name in rows if name.startswith("gccs") and name != row):
                    line[f"{title}: lead of {ours}"] = signed(lead(results, ours, row, column))
            line["Warnings"] = sum(len(run.warnings) for run in results.runs if run.row == row)
            lines.append(line)
        print_table(lines)


def plot(tables: Tables, target: Path) -> None:
    """The rivals are the rows that every size has."""
    datasets = list(dict.fromkeys(dataset for dataset, _ in tables))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4 * len(datasets), 4.6), layout="constrained")
        grid = figure.subplots(
            len(_COLUMNS), len(datasets), sharex=True, sharey="row", squeeze=False
        )
        for dataset, panels in zip(datasets, grid.T, strict=True):
            by_size = {size: table for (name, size), table in tables.items() if name == dataset}
            titles = {run.row: run.title for table in by_size.values() for run in table.runs}
            shared = [r for r in titles if all(outcomes(t, r, CLEAN) for t in by_size.values())]
            ours = gccs_row(shared)
            for panel, column in zip(panels, _COLUMNS, strict=True):
                panel.axhline(0, color="grey", linewidth=0.8)
                for at, rival in enumerate(row for row in shared if row != ours):
                    gaps = [lead(table, ours, rival, column) for table in by_size.values()]
                    places = np.array(list(by_size)) * (0.96 + 0.08 * at)  # Side by side.
                    points = [100 * gap.difference for gap in gaps]
                    (line,) = panel.plot(places, points, "os"[at % 2] + "-")
                    line.set_label(f"over {titles[rival]}")
                    ends = 100 * np.array([gap.interval for gap in gaps])
                    panel.vlines(places, *ends.T, color=line.get_color())
                panel.set_xscale("log")
                panel.set_xticks(list(by_size), [f"{size:,}" for size in by_size])
                panel.minorticks_off()
            panels[0].set_title(TITLES[dataset])
            panels[-1].set_xlabel("training images")
            panels[-1].legend(frameon=False)
        for panel, title in zip(grid[:, 0], _COLUMNS.values(), strict=True):
            panel.set_ylabel(f"{title}\nGCCS's lead, points")
    target.write_bytes(encoded(figure, target.suffix[1:]))
