"""The report's figures, such as the curves of accuracy against the budget."""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from gccs_adapters.attacks.library import TGSM

from ...defenses.defense import FINE_TUNED
from ...rendering.pages import styled
from ...rendering.tables import one_line
from ..records import WORST_CASE, Column, Results, Trial
from .columns import SLIDES_FIGURE, curve_figure, main_keys
from .summary import Measure, RowSummary, rows_of

# These sizes are in inches.
ONE_COLUMN, TWO_COLUMNS = 3.15, 6.45
_PANEL_HEIGHT, _TOP, _BOTTOM, _LEFT, _RIGHT, _BETWEEN = 2.0, 0.24, 0.42, 0.48, 0.12, 0.25
_LEGEND_LINE, _HANDLE, _LETTER = 0.15, 0.37, 0.065
_LEGEND_FONT = 8

_MARKERS = "os^DvP*X<>ph"
_COLOURS = ("#000000", "#c2410c", "#0b62a4", "#11794f", "#9d3f8f", "#7a5c00", "#555555")
_HOLLOW = {"mfc": "none", "ms": 6}  # It is larger, so that it hides no solid marker.
_TICKS = _MOST_ACROSS = 5
# This typeface suits a paper, and is embedded in a third of the time that the default takes.
_STYLE: dict[Any, Any] = {"font.family": ["STIXGeneral", "DejaVu Sans"], "axes.titlesize": 10}


def curves_figure(rows: list[RowSummary], names: Sequence[str], width: float) -> Figure:
    """Draw a panel for each of `names`, over one legend. Fixed margins save a slow layout."""
    # The long names of fine-tuned rows then share the legend's last column.
    rows = sorted(rows, key=lambda row: row.name.endswith(FINE_TUNED))
    labels = [textwrap.fill(one_line(row.label), int((width - _HANDLE) / _LETTER)) for row in rows]
    across, lines = _legend_shape(labels, width)
    legend = 0.12 + _LEGEND_LINE * lines
    height = _TOP + _PANEL_HEIGHT + _BOTTOM + legend
    step = (width - _LEFT - _RIGHT + _BETWEEN) / len(names)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height))
        for index, name in enumerate(names):
            box = np.array([_LEFT + index * step, legend + _BOTTOM, step - _BETWEEN, _PANEL_HEIGHT])
            panel = figure.add_axes(tuple(box / [width, height, width, height]))
            _draw_panel(panel, rows, name)
            panel.set_yticks(range(0, 101, 20), None if index == 0 else [])
        figure.axes[0].set_ylabel("accuracy, %", labelpad=1)
        figure.legend(
            figure.axes[0].lines[: len(rows)],
            labels,
            loc="lower center",
            ncols=across,
            frameon=False,
            fontsize=_LEGEND_FONT,
            handlelength=2.3,
            handletextpad=0.4,
            columnspacing=0.6,
            labelspacing=0.3,
            borderpad=0,
            borderaxespad=0.3,
        )
    return figure


def _legend_shape(labels: list[str], width: float) -> tuple[int, int]:
    """Return the most columns that fit the width, and the number of lines in the longest."""
    font = FontProperties(family=_STYLE["font.family"], size=_LEGEND_FONT)

    def inches(line: str) -> float:
        return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 72

    for across in range(min(len(labels), _MOST_ACROSS), 0, -1):
        columns = ["\n".join(part).split("\n") for part in np.array_split(labels, across)]
        if sum(_HANDLE + max(map(inches, lines)) for lines in columns) <= width:
            break
    return across, max(map(len, columns))


def _draw_panel(panel: Axes, rows: list[RowSummary], name: str) -> None:
    results, styles = rows[0].results, _styles(rows)
    norm = results.protocol.threat.norm
    for row, style in zip(rows, styles, strict=True):
        budgets, accuracies = np.mean([run.curves[name] for run in row.runs if run.curves], 0).T
        panel.plot(budgets, 100 * accuracies, **style)
    column = next((column for column in results.columns if column.name == name), None)
    ticks = _spaced(budgets)
    if column and column.has_own_budget:
        panel.set_xticks(ticks, [f"{tick:.2g}" for tick in ticks])
        panel.set_xlabel(column.axis_label, labelpad=2, x=0.33)
        _draw_worst_cases(panel, rows, column, budgets[-1])
    else:
        # 0.2 is 51/255, but is not written so among decimals.
        in_levels = np.allclose(np.round(255 * np.array(ticks)) / 255, ticks)
        texts = [norm.budget_text(tick) if tick and in_levels else f"{tick:.3g}" for tick in ticks]
        panel.set_xticks(ticks, texts)
        panel.set_xlabel(f"{norm.symbol} eps", labelpad=2)
    panel.set_title(one_line(column.title) if column else "Worst case", pad=4)
    panel.set_ylim(-3, 103)
    panel.grid(color="0.9", linewidth=0.5)


def _draw_worst_cases(panel: Axes, rows: list[RowSummary], column: Column, end: float) -> None:
    """Draw the robust accuracies in a band beside the curves, since they are at one budget."""
    protocol = rows[0].results.protocol
    measure = Measure(column.worst_case, "", column.worst_case)
    places = end * np.linspace(1.13, 1.47, len(rows) + 2)[1:-1]
    means = [row.mean(measure) for row in rows]
    for place, mean, style in zip(places, means, _styles(rows), strict=True):
        if mean is not None:
            panel.plot([place], [100 * mean], **style)
    share = protocol.stock[column.name]["budget"] / math.prod(protocol.data.shape)
    detail = "not run" if set(means) == {None} else f"at {share:.2g}"
    panel.axvspan(1.1 * end, 1.5 * end, color="0.93", linewidth=0, zorder=0)
    panel.text(1.3 * end, -7, f"worst case\n{detail}", ha="center", va="top")
    panel.set_xlim(-0.05 * end, 1.5 * end)


def _styles(rows: list[RowSummary]) -> list[dict[str, Any]]:
    """Return each row's line style. A fine-tuned defense has a hollow form of its marker."""
    families = list(dict.fromkeys(row.name.removesuffix(FINE_TUNED) for row in rows))
    styles = []
    for row in rows:
        index = families.index(row.name.removesuffix(FINE_TUNED))
        colour, (cycle, shape) = _COLOURS[index % len(_COLOURS)], divmod(index, len(_MARKERS))
        is_fine_tuned = row.name.endswith(FINE_TUNED)
        style = {"color": colour, "marker": _MARKERS[shape], "mew": 0.7, "lw": 0.8}
        dashes = (("-", "--"), (":", "-."))[cycle % 2][is_fine_tuned]
        styles.append(style | {"ls": dashes} | (_HOLLOW if is_fine_tuned else {"ms": 3.8}))
    return styles


def _spaced(budgets: Sequence[float]) -> list[float]:
    """Return those of the measured budgets whose labels do not run together."""
    ticks = [budgets[-1]]
    for budget in reversed(budgets[:-1]):
        if ticks[-1] - budget >= budgets[-1] / _TICKS:
            ticks.append(budget)
    return ticks[::-1]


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
    curves = [run.curves for row in rows for run in row.runs if run.curves]
    keys = main_keys(results, with_gain=False) if curves else []
    if names := [key for key in keys if all(key in by_name for by_name in curves)]:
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
        selected = list(filter(tuning.is_selected, tuning.trials))
        plot(panel, selected, "o", color="k", mfc="none", ms=10)
        panel.set_title(one_line(row.label))
    figure.supxlabel("clean accuracy on validation images, %", fontsize="medium")
    figure.supylabel("robust accuracy, %", x=0.005, fontsize="medium")
    kinds = ["all defenses", "this defense", "drew a warning", "collapsed", "selected"]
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
