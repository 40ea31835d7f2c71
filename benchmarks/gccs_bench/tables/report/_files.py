"""The report in each of its forms: for a terminal, and as files."""

from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...rendering import BLANK, TextTable, encoded, markdown_text, one_line, page, wrapped
from ...storage import public_command, to_json
from ...workers import can_fork, run_forked
from .._records import Results
from ._csv import csv_table
from ._reading import actions, findings
from ._summary import RowSummary, rows_of
from ._tables import FullTable, full_table, short_tables

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPORT_FILES = (
    "table.md",
    "table.tex",
    "table.csv",
    "report.html",
    "curves.pdf",
    "outputs.pdf",
    "trials.pdf",
    "trade-off.pdf",
)


def terminal_table(results: Results, folder: Path) -> str:
    """The short table. The files have the rest."""
    report = folder / ("report.html" if results.runs else "table.md")
    lines = [f"{table}\n" for table in short_tables(results)]
    lines += filter(None, [wrapped(" ".join(findings(results)))])
    lines += [wrapped(f"Warning: {text}", "  ") for text in actions(results)]
    return "\n".join([*lines, wrapped(f"The full report is {report}", split_words=False)])


def report_files(results: Results) -> dict[str, bytes]:
    from ._figures import draw  # matplotlib takes a second to import.

    if not results.runs and not results.tuning:
        return {}
    tasks = [partial(_in_both_forms, name, figure) for name, figure in draw(results).items()]
    processes = min(torch.get_num_threads(), len(tasks)) if can_fork() else 1
    drawn = sorted(run_forked(tasks, processes) if processes > 1 else (task() for task in tasks))
    full, pictures = full_table(results), {name: png for name, png, _ in drawn}
    files = {"table.md": _markdown(results, full).encode(), "table.tex": _latex(full).encode()}
    if results.runs:
        files |= {"table.csv": csv_table(results), "report.html": _page(results, full, pictures)}
    return files | {f"{name}.pdf": pdf for name, _, pdf in drawn}


def _in_both_forms(name: str, figure: "Figure") -> tuple[str, bytes, bytes]:
    return name, encoded(figure, "png"), encoded(figure, "pdf")


def _markdown(results: Results, full: FullTable) -> str:
    lines = [f"{table.markdown()}\n" for table in full.tables]
    lines += [markdown_text(" ".join(findings(results))), ""]
    lines += [f"- {markdown_text(text)}" for text in (*full.marks, *full.footer)]
    lines += ["", "Made by:", "", *(f"    {one_line(line)}" for line in results.commands), ""]
    return "\n".join(lines)


def _latex(full: FullTable) -> str:
    *others, last = full.tables
    lines = [r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}."]
    lines += [*(table.latex() for table in others), last.latex([*full.marks, *full.footer])]
    return "\n".join([*lines, ""])


def _page(results: Results, full: FullTable, pictures: dict[str, bytes]) -> bytes:
    rows = [row for row in rows_of(results) if not row.collapsed]
    header = ["Separability", "Mean's offset, in target stds", "Std, in target stds", "Kurtosis"]
    return page(
        "table",
        short_tables=short_tables(results),
        full=full,
        rows=rows,
        geometry=TextTable(
            "", ["Defense", *header], [[row.label, *_geometry(row)] for row in rows]
        ),
        pictures=pictures,
        results=results,
        findings=findings(results),
        actions=actions(results),
        commands=list(map(public_command, results.commands)),
        class_names=results.protocol.data.class_names,
        protocol=to_json(results.protocol, indent=2, ensure_ascii=False),
        environments=sorted({run.environment for run in results.runs}),
    )


def _geometry(row: RowSummary) -> list[str]:
    summaries = [run.outputs for run in row.runs if run.outputs]
    fits = [astuple(one.gaussian) if one.gaussian else (None,) * 3 for one in summaries]
    # None becomes NaN.
    table = np.array(
        [(one.separability, *fit) for one, fit in zip(summaries, fits, strict=True)], float
    )
    return [BLANK if np.isnan(mean) else f"{mean:.1f}" for mean in table.mean(axis=0)]
