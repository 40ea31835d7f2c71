"""Rendering tables for a terminal, Markdown, CSV and LaTeX. Users' text stays text."""

import csv
import io
import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from pylatexenc.latexencode import unicode_to_latex
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

BLANK = "–"
_FORMULA_STARTS = ("=", "+", "-", "@")
_WIDEST, _NARROWEST = 100, 30
_GAP = 2
_NAME_SHARE = 0.4  # A name wraps beyond this share of the terminal's width.


@dataclass(frozen=True)
class Cell:
    """Holds one cell's text. Markdown and LaTeX also show its `spread`, after a ±."""

    text: str
    spread: str = ""

    def __str__(self) -> str:
        return f"{self.text} ± {self.spread}" if self.spread else self.text


@dataclass(frozen=True)
class TextColumn:
    """Holds one column of a `TextTable`."""

    heading: str
    cells: list[Cell]
    best: str | None = None  # LaTeX sets the cells that have this text in bold.
    above: tuple[str, ...] = ()  # The lines of a heading that it shares with its neighbours.
    is_attached: bool = False  # If so, it always stays beside the column before it.

    @property
    def heading_lines(self) -> list[str]:
        return [one_line(text) for text in (*self.above, self.heading)]

    @property
    def texts(self) -> list[str]:
        return [one_line(cell.text) for cell in self.cells]

    @property
    def is_blank(self) -> bool:
        return all(cell.text == BLANK for cell in self.cells)


def columns_from(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[TextColumn]:
    """Return the columns of a table that is given row by row."""
    columns = zip(header, *rows, strict=True)
    return [TextColumn(heading, list(map(Cell, texts))) for heading, *texts in columns]


def filled_columns(rows: Sequence[Mapping[str, str]]) -> list[TextColumn]:
    """Return the columns that are not blank, from each row's cells by their headings."""
    columns = (TextColumn(heading, [Cell(row[heading]) for row in rows]) for heading in rows[0])
    return [column for column in columns if not column.is_blank]


@dataclass(frozen=True)
class TextTable:
    """Holds a table for the terminal, Markdown, a page or LaTeX. Its first column has the names."""

    title: str
    columns: list[TextColumn]
    text_columns: int = 1  # The columns after this many hold numbers.
    stressed: str | None = None  # The heading of the column that a page makes stand out.

    def __str__(self) -> str:
        """Fit the table to the terminal. Columns that do not fit go to a further table below."""
        width = terminal_width()
        widths = [
            max(map(cell_len, column.heading_lines + column.texts)) for column in self.columns
        ]
        if sum(widths) + _GAP * (len(widths) - 1) > width:
            widths = [min(size, int(_NAME_SHARE * width)) for size in widths]
        parts = (self._drawn(group, widths) for group in self.column_groups(widths, width, _GAP))
        return "\n\n".join([wrapped(self.title), *parts])

    def markdown(self) -> str:
        columns = self.columns
        header = [markdown_text(", ".join(column.heading_lines)) for column in columns]
        rule = ["---" if index < self.text_columns else "---:" for index in range(len(columns))]
        cells = ([markdown_text(str(cell)) for cell in column.cells] for column in columns)
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *zip(*cells, strict=True)))
        return "\n".join([f"# {markdown_text(self.title)}", "", *lines])

    def column_groups(self, widths: list[int], width: int, gap: int) -> Iterator[list[int]]:
        """Split the columns into groups that fit. Each group begins with the column of names."""
        attached = [index for index, column in enumerate(self.columns) if column.is_attached]
        group = [0]
        for column in (index for index in range(1, len(widths)) if index not in attached):
            new = [column, column + 1] if column + 1 in attached else [column]
            if group[1:] and sum(widths[index] + gap for index in group + new) - gap > width:
                yield group
                group = [0]
            group += new
        yield group

    def _drawn(self, group: list[int], widths: list[int]) -> str:
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
        for index in group:
            table.add_column(
                Text("\n".join(self.columns[index].heading_lines)),
                justify="left" if index < self.text_columns else "right",
                max_width=widths[index],
                overflow="fold",
            )
        for texts in zip(*(self.columns[index].texts for index in group), strict=True):
            table.add_row(*map(Text, texts))
        console = Console(file=io.StringIO(), width=terminal_width(), record=True)
        console.print(table)
        return "\n".join(line.rstrip() for line in console.export_text().splitlines())


def terminal_width() -> int:
    return max(_NARROWEST, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))


def wrapped(
    text: str, indent: str = "", *, split_words: bool = True, width: int | None = None
) -> str:
    """Wrap a text. Without `split_words`, a long path stays whole so that it can be copied."""
    return textwrap.fill(
        one_line(text),
        width or terminal_width(),
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=split_words,
    )


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", one_line(text))
    return re.sub(r"(:(?=//)|(?<=www)\.)", r"\\\1", escaped)  # This keeps it from becoming a link.


def csv_text(text: str) -> str:
    """Return a text that a spreadsheet will not run, even if it starts like a formula."""
    return f"'{one_line(text)}" if text.lstrip().startswith(_FORMULA_STARTS) else one_line(text)


def csv_file(rows: Iterable[Iterable[object]]) -> bytes:
    file = io.StringIO()
    csv.writer(file, lineterminator="\n").writerows(rows)
    return file.getvalue().encode()


_PREAMBLE = r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs}."
# These widths are in points, for 10 pt text. The two-column article class is among the narrowest.
_COLUMN, _PAGE, _GAP_POINTS, _LONGEST_NAME = 229, 469, 8, 170
_HEADING_LETTERS = 11  # A longer heading is broken.


def latex_document(*tables: str) -> bytes:
    return "\n".join([_PREAMBLE, *tables, ""]).encode()


def latex_table(table: TextTable, label: str, notes: str) -> str:
    """Return a table as LaTeX. Columns that do not fit go to a further block, so none shrinks."""
    names, *columns = table.columns
    longest = max(map(_points, [names.heading, *names.texts]))
    widths = [min(longest, _LONGEST_NAME), *(_width(column, columns) for column in columns)]
    alignment = "l" if longest <= _LONGEST_NAME else f"p{{{_LONGEST_NAME}pt}}"
    blocks = (
        _tabular(alignment, *(table.columns[index] for index in group))
        for group in table.column_groups(widths, _PAGE, _GAP_POINTS)
    )
    kind = "table" if sum(widths) + _GAP_POINTS * len(columns) <= _COLUMN else "table*"
    has_best = any(column.best for column in columns)
    caption = f"{table.title}{', with the best in bold' if has_best else ''}. {notes}"
    lines = [
        rf"\begin{{{kind}}}",
        rf"\caption{_escaped(caption)}",
        rf"\label{{{label}}}",
        rf"\centering\setlength{{\tabcolsep}}{{{_GAP_POINTS // 2}pt}}\medskip",
        "\n\\par\\medskip\n".join(blocks),
        rf"\end{{{kind}}}",
    ]
    return "\n".join(lines)


def _width(column: TextColumn, columns: list[TextColumn]) -> int:
    figures = (f"{cell.text} ±{cell.spread}".rstrip(" ±") for cell in column.cells)
    sharing = sum(other.above == column.above for other in columns)
    above = max(map(_points, column.above), default=0) // sharing
    return max(above, *map(_points, [*_lines(column.heading), *figures]))


def _tabular(alignment: str, names: TextColumn, *columns: TextColumn) -> str:
    header = [names.heading, *(_stacked(_lines(column.heading), "r") for column in columns)]
    rows = zip(*map(_cells, (names, *columns)), strict=True)
    lines = [
        rf"\begin{{tabular}}{{@{{}}{alignment}{'r' * len(columns)}@{{}}}}",
        *(r"\toprule", *_shared_headings(columns), _row(header), r"\midrule"),
        *(*map(_row, rows), r"\bottomrule", r"\end{tabular}"),
    ]
    return "\n".join(lines)


def _shared_headings(columns: Sequence[TextColumn]) -> list[str]:
    if not any(column.above for column in columns):
        return []
    cells, rules, first = [""], "", 2
    for above, group in groupby(column.above for column in columns):
        count = len(list(group))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_stacked(above, 'c')}}}")
        rules += rf"\cmidrule(l){{{first}-{first + count - 1}}}"
        first += count
    return [_row(cells), rules]


def _cells(column: TextColumn) -> list[str]:
    """Write a column's cells, with the spreads padded so that the means line up."""
    longest, found = max(len(cell.spread) for cell in column.cells), []
    for cell in column.cells:
        is_best = cell.text == column.best
        text = rf"\textbf{_escaped(cell.text)}" if is_best else _escaped(cell.text)
        if cell.spread:
            text += r"\,$\pm$\," + r"\phantom{0}" * (longest - len(cell.spread)) + cell.spread
        found.append(text)
    return found


def _lines(heading: str) -> list[str]:
    return textwrap.wrap(one_line(heading), _HEADING_LETTERS, break_long_words=False)


def _stacked(lines: Sequence[str], side: str) -> str:
    text = r"\\".join(map(_escaped, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _points(text: str) -> int:
    """Return a little more than a text's width in Computer Modern, which is wider than Times."""
    narrow = sum(letter in " .,:-fijlt()" for letter in text)
    wide = sum(letter.isupper() or letter in "mw+" or not letter.isascii() for letter in text)
    return round(5.2 * len(text) - 1.9 * narrow + 2.8 * wide)


def _escaped(text: str) -> str:
    # The braces stop a leading [ or * from being read as an argument of the \\ before it.
    code = unicode_to_latex(
        one_line(text), unknown_char_policy="unihex", unknown_char_warning=False
    )
    return f"{{{code}}}"
