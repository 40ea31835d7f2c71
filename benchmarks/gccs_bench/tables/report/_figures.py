"""The report's figures."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gccs_adapters.attacks import TGSM

from ...rendering import one_line, styled
from .._records import WORST_CASE, Results, Trial
from ._curves import ONE_COLUMN, TWO_COLUMNS, curve_names, curves_figure
from ._names import SLIDES_FIGURE, curve_figure
from ._summary import RowSummary, rows_of

_PANELS_ACROSS = 4
_TICK_GAPS = 4  # More labels than that run together in a narrow panel.
_WIDTH = 11  # It is in inches.


def draw(results: Results) -> dict[str, Callable[[], Figure]]:
    """Return a function for each figure, the slowest first, so that processes can share them."""
    rows = [row for row in rows_of(results) if not row.collapsed]
    figures: dict[str, Callable[[], Figure]] = {}
    tuned = [row for row in rows_of(results) if row.name in results.tuning]
    if tuned and not results.protocol.settings.tune_for_clean:
        figures["trials"] = partial(_trials, tuned, results)
    if rows:
        figures["outputs"] = partial(_outputs, rows, results.protocol.data.class_names)
    rows = [row for row in rows if any(run.curves for run in row.runs)]
    if names := curve_names(results, rows):
        figures["curves"] = partial(curves_figure, rows, names, _WIDTH)
    if TGSM.name in names:
        figures[SLIDES_FIGURE] = partial(curves_figure, rows, [TGSM.name, WORST_CASE], TWO_COLUMNS)
    for name in names:
        figures[curve_figure(name)] = partial(curves_figure, rows, [name], ONE_COLUMN)
    return {name: styled()(make) for name, make in figures.items()}


def _grid(
    count: int, height: float, top: float, bottom: float, left: float
) -> tuple[Figure, list[Axes]]:
    """Make a grid of panels, with sizes in inches. Fixed margins save a slow layout."""
    down, across = math.ceil(count / _PANELS_ACROSS), min(count, _PANELS_ACROSS)
    whole, between = top + bottom + height * down, 0.55
    figure = Figure(figsize=(_WIDTH, whole))
    grid = figure.add_gridspec(
        down,
        across,
        left=left / _WIDTH,
        right=0.985,
        top=1 - (top + between / 2) / whole,
        bottom=(bottom + between / 2) / whole,
        hspace=between / (height - between),
        wspace=0.15,
    )
    return figure, [figure.add_subplot(grid[index]) for index in range(count)]


def _trials(rows: list[RowSummary], results: Results) -> Figure:
    """Draw a panel for each row's trials, over those of all rows in grey."""
    figure, panels = _grid(len(rows), height=2.2, top=0.35, bottom=0.3, left=0.65)
    every = [trial for row in rows for trial in results.tuning[row.name].trials]
    # Collapsed trials go to the left edge, or they would squeeze the rest into a corner.
    left = min((100 * trial.clean for trial in every if not trial.collapsed), default=2) - 2

    def plot(panel: Axes, trials: list[Trial], marker: str, **style: Any) -> None:
        points = [(trial.clean, trial.worst_case or 0) for trial in trials]
        clean, worst = 100 * np.reshape(points, (-1, 2)).T
        panel.plot(clean.clip(left), worst, marker, **style)

    for panel, row in zip(panels, rows, strict=True):
        tuning = results.tuning[row.name]
        trials = [trial for trial in tuning.trials if not trial.collapsed]
        plot(panel, every, ".", color="0.8")
        plot(panel, [trial for trial in trials if not trial.warnings], "o", color="C0", ms=4)
        plot(panel, [trial for trial in trials if trial.warnings], "x", color="C3")
        plot(panel, [trial for trial in tuning.trials if trial.collapsed], "<", color="C3")
        plot(
            panel,
            list(filter(tuning.is_selected, tuning.trials)),
            "o",
            color="k",
            mfc="none",
            ms=10,
        )
        panel.set_title(one_line(row.label))
    figure.supxlabel("clean accuracy on validation images, %", fontsize="medium")
    figure.supylabel("robust accuracy, %", x=0.005, fontsize="medium")
    kinds = ["all rows", "this row", "drew a warning", "collapsed", "selected"]
    figure.legend(panel.lines, kinds, loc="upper center", ncols=5, frameon=False)
    return figure


def _outputs(rows: list[RowSummary], class_names: tuple[str, ...]) -> Figure:
    figure, panels = _grid(len(rows), height=1.7, top=0, bottom=0.55, left=0.2)
    for panel, row in zip(panels, rows, strict=True):
        outputs = row.runs[0].outputs
        assert outputs is not None
        steps = {}
        for colour, (label, counts) in enumerate(outputs.histograms["own"].items()):
            edges = np.linspace(*outputs.range, len(counts) + 1)
            steps[label] = panel.stairs(counts, edges, color=f"C{colour}")
        competitors = np.mean(list(outputs.histograms["rival"].values()), axis=0)
        shade = panel.stairs(competitors, edges, fill=True, color="0.82", zorder=0)
        panel.set(title=one_line(row.label), yticks=[])
        panel.xaxis.set_major_locator(MaxNLocator(_TICK_GAPS))
    titles = [*(one_line(class_names[int(label)])[:24] for label in steps), "best competing class"]
    handles = [*steps.values(), shade]
    figure.legend(handles, titles, loc="lower center", ncols=6, frameon=False)
    return figure
