"""The report's figures."""

import io
import math
import warnings

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from .._results import Json
from ._summary import ATTACK_TITLES, Row, rows_of
from ._text import one_line

_CURVE_TITLES = {"worst_case": "Worst case", **ATTACK_TITLES}
_PANELS_ACROSS = 4
_STYLE = {
    "text.parse_math": False,  # A $ in a name is only a $.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


def draw(results: Json) -> dict[str, Figure]:
    rows = [row for row in rows_of(results) if not row.collapsed]
    figures = {}
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        if rows and "curves" in rows[0].runs[0]:
            figures["curves"] = _curves(rows)
        if rows:
            figures["outputs"] = _outputs(rows, results["protocol"]["data"]["class_names"])
    return figures


def encoded(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's own text has the name.
        undated = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(file, format=kind, dpi=100, metadata=undated)
    return file.getvalue()


def _label(row: Row, rows: list[Row]) -> str:
    """A figure has no column for the setting, so rows that share a title carry theirs."""
    setting = row.runs[0].get("setting")
    shared = sum(other.title == row.title for other in rows) > 1
    return one_line(f"{row.title}, {setting}" if shared and setting else row.title)


def _curves(rows: list[Row]) -> Figure:
    names = [name for name in _CURVE_TITLES if name in rows[0].runs[0]["curves"]]
    figure = Figure(figsize=(11, 3.1 + 0.2 * math.ceil(len(rows) / 4)), layout="constrained")
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    # A defense and its fine-tuned form share a colour.
    families = list(dict.fromkeys(row.name.removesuffix(":fine-tuned") for row in rows))
    for panel, name in zip(panels, names, strict=True):
        for row in rows:
            budgets, accuracies = np.mean([run["curves"][name] for run in row.runs], axis=0).T
            family = row.name.removesuffix(":fine-tuned")
            style = ".-" if family == row.name else ".--"
            panel.plot(budgets, 100 * accuracies, style, color=f"C{families.index(family)}")
        unit = "share of values changed" if name == "jsma" else "L∞ eps"
        panel.set(title=_CURVE_TITLES[name], xlabel=unit, ylim=(-2, 102))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("accuracy, %")
    titles = [_label(row, rows) for row in rows]
    figure.legend(panels[0].lines, titles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _outputs(rows: list[Row], class_names: list[str]) -> Figure:
    down = math.ceil(len(rows) / _PANELS_ACROSS)
    figure = Figure(figsize=(11, 0.6 + 1.7 * down), layout="constrained")
    for position, row in enumerate(rows, 1):
        panel = figure.add_subplot(down, min(len(rows), _PANELS_ACROSS), position)
        outputs = row.runs[0]["outputs"]
        steps = {}
        for colour, (label, counts) in enumerate(outputs["histograms"]["own"].items()):
            edges = np.linspace(outputs["range"][0], outputs["range"][1], len(counts) + 1)
            steps[label] = panel.stairs(counts, edges, color=f"C{colour}")
        rivals = np.mean(list(outputs["histograms"]["rival"].values()), axis=0)
        shade = panel.stairs(rivals, edges, fill=True, color="0.82", zorder=0)
        panel.set(title=_label(row, rows), yticks=[])
    titles = [*(one_line(class_names[int(label)])[:24] for label in steps), "best rival"]
    handles = [*steps.values(), shade]
    figure.legend(handles, titles, loc="outside lower center", ncols=6, frameon=False)
    return figure
