"""The summary and the plot of the comparison."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from gccs_bench.report import STYLE, encoded

from ..records import Record, Records, lead, percent, print_table
from ..sources import TITLES

RECIPE = "GCCS, robust"
SLOW_RECIPE, SLOW_PGD_AT = f"{RECIPE}, several steps", "PGD-AT, several steps"
BUDGET = 6  # In epochs of plain training.

_MARKERS = "*osDv^<>PXphd"

# A method and its budget, to its records in the order of their seeds.
Rows = dict[tuple[str, float], list[Record]]


def _by_dataset(stored: Records) -> dict[str, Rows]:
    datasets: dict[str, Rows] = defaultdict(lambda: defaultdict(list))
    runs = stored.read(kind="run")
    for record in sorted(runs, key=lambda record: record["seed"]):
        datasets[record["dataset"]][record["method"], record["budget"]].append(record)
    return {name: datasets[name] for name in TITLES if name in datasets}


def summarise(stored: Records) -> None:
    for dataset, rows in _by_dataset(stored).items():
        print(f"\n{TITLES[dataset]}. Leads are the recipe's, paired, with 95% intervals.\n")
        table, notes = [], []
        for (method, budget), records in sorted(rows.items(), key=lambda row: row[0][1]):
            cells = {"Method": method, "Time": budget, "Epochs": f"{records[0]['epochs']:.1f}"}
            cells["Seeds"] = len(records)
            columns = {"clean": "Clean", "worst_case": "Worst case"}
            cells |= {title: f"{percent(records, key):.1f}" for key, title in columns.items()}
            if method != RECIPE and (ours := rows.get((RECIPE, budget))):
                cells |= {f"Lead: {key}": lead(ours, records, key) for key in columns}
            table.append(cells)
            notes += _notes(method, records, rows)
        print_table(table)
        print(*notes, sep="\n")


def _notes(method: str, records: list[Record], rows: Rows) -> list[str]:
    first = records[0]
    notes = [f"{method}, seed {r['seed']}: {text}" for r in records for text in r["warnings"]]
    if "autoattack" in first:
        reference, ours = (percent([first], column) for column in ("autoattack", "audit"))
        notes.append(f"{method}: AutoAttack leaves {reference:.1f}, the audit {ours:.1f}.")
        weakest = np.mean([record["by_class"] for record in records], axis=0).min()
        notes.append(f"{method}: its weakest class has a clean accuracy of {weakest:.1f}.")
    hurried = rows.get((RECIPE, BUDGET / 2))
    if hurried and first["budget"] == BUDGET and method.startswith(("PGD-AT", "TRADES")):
        gap = lead(hurried, records, "worst_case")
        notes.append(f"{method}: in half the time, the recipe leads it by {gap}.")
    if method == SLOW_RECIPE and (rival := rows.get((SLOW_PGD_AT, first["budget"]))):
        clean, worst = (lead(records, rival, column) for column in ("clean", "worst_case"))
        notes.append(
            f"{method}: at time {first['budget']:g}, it leads {SLOW_PGD_AT} by {clean} when clean "
            f"and {worst} in the worst case."
        )
    return notes


def _style(method: str, index: int) -> dict[str, Any]:
    """tab20 pairs each dark colour with a light one; the dark ones go first."""
    return {
        "color": matplotlib.colormaps["tab20"](2 * index % 20 + index // 10),
        "marker": _MARKERS[index],
        "markersize": 11 if method == RECIPE else 6,
        "zorder": 3 if method == RECIPE else 2,
    }


def plot(stored: Records, target: Path) -> None:
    datasets = _by_dataset(stored)
    methods = list(dict.fromkeys(method for rows in datasets.values() for method, _ in rows))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 0.8 + 3 * len(datasets)), layout="constrained")
        grid = figure.subplots(len(datasets), 3, squeeze=False)
        for (dataset, rows), (whole, close, timed) in zip(datasets.items(), grid, strict=True):
            top = max(percent(rows[key], "worst_case") for key in rows if key[1] == BUDGET)
            for index, method in enumerate(methods):
                style = _style(method, index)
                budgets = sorted(budget for name, budget in rows if name == method)
                worst = [percent(rows[method, budget], "worst_case") for budget in budgets]
                timed.plot(budgets, worst, label=method, **style)
                if records := rows.get((method, BUDGET)):
                    robust = percent(records, "worst_case")
                    whole.plot(percent(records, "clean"), robust, **style)
                    if robust > top - 8:
                        seeds = [
                            (percent([r], "clean"), percent([r], "worst_case")) for r in records
                        ]
                        close.plot(*zip(*seeds, strict=True), linestyle="", **style)
            whole.set(title=TITLES[dataset], xlabel="clean, %", ylabel="worst case, %")
            close.set(title="The leaders, seed by seed", xlabel="clean, %")
            timed.set(title="By training time", xlabel="time, in epochs of cross-entropy")
            timed.set_xscale("log", base=2)
            times = sorted({budget for _, budget in rows})
            timed.set_xticks(times, [f"{budget:g}" for budget in times])
            for panel in (whole, close, timed):
                panel.grid(alpha=0.25)
        handles = grid[0, 2].lines
        figure.legend(handles, methods, loc="outside lower center", ncols=5, frameon=False)
    target.write_bytes(encoded(figure, target.suffix[1:]))
