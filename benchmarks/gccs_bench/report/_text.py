"""The table for a terminal, Markdown, LaTeX and CSV. Users' names stay text in each."""

import csv
import io
import re
import textwrap

from pylatexenc.latexencode import unicode_to_latex
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..results import CLEAN, WORST_CASE, Results
from ..statistics import Interval
from ._layout import TEXT_COLUMNS, Block, lay_out
from ._summary import Measure, Row, measures_of, rows_of

_NOTE_WIDTH = 100
_FORMULA_STARTS = ("=", "+", "-", "@")


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def terminal_table(results: Results) -> str:
    layout = lay_out(results)
    notes = (
        textwrap.fill(one_line(text), _NOTE_WIDTH, subsequent_indent="  ")
        for text in (*layout.marks, *layout.footer)
    )
    return "\n".join([*map(_terminal_block, layout.blocks), *notes, ""])


def _terminal_block(block: Block) -> str:
    table = Table(box=box.SIMPLE_HEAD, padding=0, pad_edge=False, show_edge=False)
    for position, title in enumerate(block.header):
        stacked = re.sub(r"(?<=,) |(?<= on) | (?=sample$)", "\n", one_line(title))
        table.add_column(
            Text(f" {stacked}"), justify="left" if position < TEXT_COLUMNS else "right"
        )
    for cells in block.cells:
        table.add_row(*(Text(f" {one_line(cell)}") for cell in cells))
    # Wide enough never to cut a figure short.
    console = Console(file=io.StringIO(), width=1000, record=True)
    console.print(table)
    return "\n".join([one_line(block.title), "", console.export_text()])


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", one_line(text))
    return re.sub(r"(:(?=//)|(?<=www)\.)", r"\\\1", escaped)  # Or it would become a link.


def markdown_table(results: Results) -> str:
    layout = lay_out(results)
    lines = []
    for block in layout.blocks:
        rule = ["---" if at < TEXT_COLUMNS else "---:" for at in range(len(block.header))]
        header, *rows = ([_markdown(cell) for cell in row] for row in (block.header, *block.cells))
        lines += [f"# {_markdown(block.title)}", ""]
        lines += [*(f"| {' | '.join(row)} |" for row in (header, rule, *rows)), ""]
    lines += [f"- {_markdown(text)}" for text in (*layout.marks, *layout.footer)]
    lines += ["", "Made by:", "", *(f"    {one_line(line)}" for line in results.commands), ""]
    return "\n".join(lines)


def _latex(text: str) -> str:
    # The braces stop a leading [ or * from being read as an argument of the \\ before it.
    return "{" + unicode_to_latex(one_line(text), unknown_char_policy="unihex") + "}"


def latex_table(results: Results) -> str:
    layout = lay_out(results)
    notes = "\n".join(_latex(text) for text in (*layout.marks, *layout.footer))
    lines = [r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}."]
    for block in layout.blocks:
        columns = "l" * TEXT_COLUMNS + "r" * (len(block.header) - TEXT_COLUMNS)
        header, *rows = (
            " & ".join(map(_latex, row)) + r" \\" for row in (block.header, *block.cells)
        )
        lines += [
            r"\begin{table*}",
            rf"\caption{_latex(block.title)}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            *[rf"\par\smallskip{{\footnotesize {notes}\par}}"] * (block is layout.blocks[-1]),
            r"\end{table*}",
        ]
    return "\n".join([*lines, ""])


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{one_line(text)}" if text.lstrip().startswith(_FORMULA_STARTS) else one_line(text)


def _csv_record(row: Row) -> dict[str, object]:
    """Columns are only ever added at the end, for programs that read them by position."""
    first, measures = row.runs[0], measures_of(row.results)
    record: dict[str, object] = {
        "row": _inert(row.name),
        "setting": first.setting and _inert(first.setting),
        "epochs": first.epochs,
        "seeds": len(row.seeds),
        "collapsed": row.collapsed,
        "warnings": "; ".join(text.partition(":")[0] for text in row.warnings),
    }
    late = {one.key: row.accuracy(one) for one in measures if one.beside_attack}
    figures = {
        one.key: row.accuracy(one) for one in measures if not (one.balanced or one.beside_attack)
    }
    for column in (CLEAN, WORST_CASE):
        gain = row.against_baseline(Measure(column, column, column))
        figures[f"{column}_gain"] = (gain.difference, gain.interval) if gain else None
    figures |= {one.key: row.accuracy(one) for one in measures if one.balanced}
    threat = row.results.protocol.threat
    record |= _csv_figures(figures) | {
        "norm": threat.norm.name,
        "eps": threat.eps,
        "weight_decay": first.weight_decay,
        "learning_rate": first.learning_rate,
        "protocol_version": min(run.protocol_version for run in row.runs),
        "audit_version": min(run.audit_version for run in row.runs),
    }
    return record | _csv_figures(late)


def _csv_figures(figures: dict[str, tuple[float, Interval] | None]) -> dict[str, object]:
    cells: dict[str, object] = {}
    for key, figure in figures.items():
        name = _inert(key)
        values = [f"{100 * part:.2f}" for part in (figure[0], *figure[1])] if figure else [""] * 3
        cells |= dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))
    return cells


def csv_table(results: Results) -> str:
    records = [_csv_record(row) for view in results.by_eps() for row in rows_of(view)]
    file = io.StringIO()
    writer = csv.DictWriter(file, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()
