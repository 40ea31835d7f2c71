"""The report in each of its forms: for a terminal, as a page, and for a paper."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...rendering.pages import encoded, page
from ...rendering.tables import (
    BLANK,
    TextTable,
    filled_columns,
    latex_document,
    latex_table,
    markdown_text,
    one_line,
    wrapped,
)
from ...storage.records import to_json
from ...workers import can_fork, run_forked
from ..records import Results
from .columns import csv_table, main_keys, main_table, slug, table_records
from .notes import FullTable, caption, full_table, selection_table, short_tables
from .summary import RowSummary, actions, findings, rows_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def latex_file(results: Results, keys: Sequence[str] = ()) -> bytes:
    """Return table.tex, which has a table for each budget."""
    name = label(results.protocol.dataset, results.protocol.settings.model)
    if not results.runs:
        text = "Each trial was selected on these images, so its figures are optimistic."
        return latex_document(latex_table(selection_table(results), name, text))
    keys = keys or main_keys(results, with_gain=False)
    first, *others = (main_table(view, keys) for view in results.by_eps())
    tables = [latex_table(first, name, caption([results], keys))]
    for number, table in enumerate(others, 2):
        if len(table.columns) > 1:
            text = f"The same models and images as at {results.protocol.threat}."
            tables.append(latex_table(table, f"{name}-{number}", text))
    return latex_document(*tables)


def label(*names: str) -> str:
    return f"tab:{slug('-'.join(names).encode('ascii', 'ignore').decode())}"


_ON_THE_PAGE = ("curves", "outputs", "trials")
_GEOMETRY = ("Separability", "Mean's offset, in target stds", "Std, in target stds", "Kurtosis")


def terminal_table(
    results: Results, folder: Path, keys: Sequence[str] = (), remarks: Sequence[str] = ()
) -> str:
    """Return the short table as a terminal shows it. The files have the rest."""
    ending = f"The full report is {folder / ('report.html' if results.runs else 'table.md')}"
    sentences = [*findings(results), *remarks]
    return terminal_text(short_tables(results, keys), sentences, actions(results), ending)


def terminal_text(
    tables: list[TextTable], sentences: list[str], warnings: list[str], ending: str
) -> str:
    lines = [f"{table}\n" for table in tables]
    lines += filter(None, [wrapped(" ".join(sentences))])
    lines += [wrapped(f"Warning: {text}", "  ") for text in warnings]
    return "\n".join([*lines, wrapped(ending, split_words=False)])


def report_files(results: Results, keys: Sequence[str] = ()) -> dict[str, bytes]:
    """Return the report's files. `keys` choose the columns of all but the full tables."""
    from .figures import draw

    if not results.runs and not results.tuning:
        return {}
    tasks = [partial(_drawn, name, figure) for name, figure in draw(results).items()]
    processes = min(torch.get_num_threads(), len(tasks)) if can_fork() else 1
    drawn = sorted(run_forked(tasks, processes) if processes > 1 else (task() for task in tasks))
    full, pictures = full_table(results), {name: png for name, png, _ in drawn}
    if keys:
        tables = short_tables(results, keys)
        markdown = brief_markdown(tables, caption([results], keys), actions(results))
    else:
        markdown = _markdown(results, full)
    files = {"table.md": markdown.encode(), "table.tex": latex_file(results, keys)}
    if results.runs:
        files["table.csv"] = csv_table(table_records(results))
        files["report.html"] = _page(results, keys, full, pictures)
    return files | {f"{name}.pdf": pdf for name, _, pdf in drawn}


def brief_markdown(tables: list[TextTable], notes: str, warnings: list[str]) -> str:
    lines = [f"{table.markdown()}\n" for table in tables]
    lines += [markdown_text(notes), ""]
    return "\n".join([*lines, *(f"- Warning: {markdown_text(text)}\n" for text in warnings)])


def _drawn(name: str, make: Callable[[], "Figure"]) -> tuple[str, bytes, bytes]:
    figure = make()
    return name, encoded(figure, "png") if name in _ON_THE_PAGE else b"", encoded(figure, "pdf")


def _markdown(results: Results, full: FullTable) -> str:
    lines = [f"{table.markdown()}\n" for table in full.tables]
    lines += [markdown_text(" ".join(findings(results))), ""]
    lines += [f"- {markdown_text(text)}" for text in (*full.marks, *full.footer)]
    lines += ["", "Made by:", "", *(f"    {one_line(line)}" for line in results.commands), ""]
    return "\n".join(lines)


def _page(
    results: Results, keys: Sequence[str], full: FullTable, pictures: dict[str, bytes]
) -> bytes:
    rows = [row for row in rows_of(results) if not row.collapsed]
    return page(
        "table",
        short_tables=short_tables(results, keys),
        full=full,
        rows=rows,
        geometry=rows and TextTable("", filled_columns(list(map(_geometry, rows)))),
        pictures=pictures,
        results=results,
        findings=findings(results),
        actions=actions(results),
        class_names=results.protocol.data.class_names,
        protocol=to_json(results.protocol, indent=2, ensure_ascii=False),
        environments=sorted({run.environment for run in results.runs}),
    )


def _geometry(row: RowSummary) -> dict[str, str]:
    summaries = [run.outputs for run in row.runs if run.outputs]
    fits = [astuple(summary.gaussian) if summary.gaussian else (None,) * 3 for summary in summaries]
    # None becomes NaN.
    table = np.array(
        [(summary.separability, *fit) for summary, fit in zip(summaries, fits, strict=True)], float
    )
    cells = [BLANK if np.isnan(mean) else f"{mean:.1f}" for mean in table.mean(axis=0)]
    return {"Defense": row.label, **dict(zip(_GEOMETRY, cells, strict=True))}
