"""The report's figures."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...defenses import FINE_TUNED
from ...rendering import STYLE, one_line
from .._records import WORST_CASE, Results, Trial
from ._summary import RowSummary, attack_columns, rows_of
from ._trade_off import Point, eps_curves, points

_PANELS_ACROSS = 4
_TICK_GAPS = 4  # More labels than that run together in a narrow panel.
_COLOURS, _MARKERS = 10, ".x^s"  # When the colours repeat, the marker changes.


def draw(results: Results) -> dict[str, Figure]:
    rows = [row for row in rows_of(results) if not row.collapsed]
    figures = {}
    with matplotlib.rc_context(STYLE):
        if rows and rows[0].runs[0].curves:
            figures["curves"] = _curves(rows, results)
        if rows:
            figures["outputs"] = _outputs(rows, results.protocol.data.class_names)
        tuned = [row for row in rows_of(results) if row.name in results.tuning]
        if tuned and not results.protocol.settings.tune_for_clean:
            figures["trials"] = _trials(tuned, results)
        if curves := eps_curves(results):
            figures["trade-off"] = _trade_off(curves)
    return figures


def _curves(rows: list[RowSummary], results: Results) -> Figure:
    texts = {WORST_CASE: ("Worst case", results.protocol.threat.norm.axis_label)}
    texts |= {column.name: (column.title, column.axis_label) for column in attack_columns(results)}
    names = [name for name in texts if name in (rows[0].runs[0].curves or {})]
    figure = Figure(figsize=(11, 3.1 + 0.2 * math.ceil(len(rows) / 4)), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    # A defense and its fine-tuned form share a colour.
    families = list(dict.fromkeys(row.name.removesuffix(FINE_TUNED) for row in rows))
    for panel, name in zip(panels, names, strict=True):
        for row in rows:
            budgets, accuracies = np.mean(
                [run.curves[name] for run in row.runs if run.curves], axis=0
            ).T
            family = row.name.removesuffix(FINE_TUNED)
            cycle, colour = divmod(families.index(family), _COLOURS)
            style = _MARKERS[cycle % len(_MARKERS)] + ("-" if family == row.name else "--")
            panel.plot(budgets, 100 * accuracies, style, color=f"C{colour}")
        panel.set(title=one_line(texts[name][0]), xlabel=texts[name][1], ylim=(-2, 102))
        panel.xaxis.set_major_locator(MaxNLocator(_TICK_GAPS))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("accuracy, %")
    titles = [one_line(row.label) for row in rows]
    figure.legend(panels[0].lines, titles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _trials(rows: list[RowSummary], results: Results) -> Figure:
    """A panel for each row's trials, over those of all rows in grey."""
    down, across = math.ceil(len(rows) / _PANELS_ACROSS), min(len(rows), _PANELS_ACROSS)
    figure = Figure(figsize=(11, 0.8 + 2.2 * down), layout="constrained")
    every = [trial for row in rows for trial in results.tuning[row.name].trials]
    # Collapsed trials go to the left edge, or they would squeeze the rest into a corner.
    left = min((100 * trial.clean for trial in every if not trial.collapsed), default=2) - 2

    def plot(panel: Axes, trials: list[Trial], marker: str, **style: Any) -> None:
        clean, worst = 100 * np.reshape(points(trials), (-1, 2)).T
        panel.plot(clean.clip(left), worst, marker, **style)

    for position, row in enumerate(rows, 1):
        panel, tuning = figure.add_subplot(down, across, position), results.tuning[row.name]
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
    figure.supylabel("worst case, %", fontsize="medium")
    kinds = ["all rows", "this row", "drew a warning", "collapsed", "selected"]
    figure.legend(panel.lines, kinds, loc="outside upper center", ncols=5, frameon=False)
    return figure


def _trade_off(curves: dict[str, list[Point]]) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.add_subplot(xlabel="clean accuracy on validation images, %")
    for curve in curves.values():
        clean, worst = 100 * np.array(curve).T
        panel.plot(clean, worst, "o-", ms=4)
    panel.set(ylabel="worst case, %", title="Over the training eps")
    panel.grid(alpha=0.25)
    names = list(map(one_line, curves))
    figure.legend(panel.lines, names, loc="outside right upper", frameon=False)
    return figure


def _outputs(rows: list[RowSummary], class_names: tuple[str, ...]) -> Figure:
    down = math.ceil(len(rows) / _PANELS_ACROSS)
    figure = Figure(figsize=(11, 0.6 + 1.7 * down), layout="constrained")
    for position, row in enumerate(rows, 1):
        panel = figure.add_subplot(down, min(len(rows), _PANELS_ACROSS), position)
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
    figure.legend(handles, titles, loc="outside lower center", ncols=6, frameon=False)
    return figure
