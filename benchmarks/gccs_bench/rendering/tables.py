"""Rendering tables for a terminal, Markdown, CSV and LaTeX. Users' text stays text."""

import csv
import io
import re
import shutil
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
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
class TextTable:
    """Holds a table of texts, for the terminal, Markdown or an HTML page."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1  # The columns after this many hold numbers.
    stressed: str | None = None  # The heading of the column that a page makes stand out.
    attached: frozenset[int] = frozenset()  # Columns that are never parted from the one before.
    above: dict[int, tuple[str, ...]] = field(default_factory=dict)  # Lines over a heading.

    @classmethod
    def of(
        cls,
        title: str,
        rows: Sequence[dict[str, str]],
        text_columns: int = 1,
        stressed: str | None = None,
    ) -> "TextTable":
        """Build a table from each row's cells, keyed by heading. An empty column is left out."""
        header = [heading for heading in rows[0] if any(row[heading] != BLANK for row in rows)]
        cells = [[row[heading] for heading in header] for row in rows]
        return cls(title, header, cells, text_columns, stressed)

    def __str__(self) -> str:
        """Fit the table to the terminal. Columns that do not fit go to a further table below."""
        width = terminal_width()
        widths = self._widths(width)
        groups = column_groups(widths, width, _GAP, self.attached)
        parts = (self._drawn(group, widths) for group in groups)
        return "\n\n".join([wrapped(self.title), *parts])

    def markdown(self) -> str:
        rule = ["---" if index < self.text_columns else "---:" for index in range(len(self.header))]
        headings = [", ".join(self._heading(index)) for index in range(len(self.header))]
        header, *rows = (list(map(markdown_text, row)) for row in (headings, *self.rows))
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([f"# {markdown_text(self.title)}", "", *lines])

    def _heading(self, at: int) -> list[str]:
        return [one_line(text) for text in (*self.above.get(at, ()), self.header[at])]

    def _widths(self, width: int) -> list[int]:
        natural = [
            max(map(cell_len, [*self._heading(i), *(one_line(row[i]) for row in self.rows)]))
            for i in range(len(self.header))
        ]
        if sum(natural) + _GAP * (len(natural) - 1) <= width:
            return natural
        return [min(size, int(_NAME_SHARE * width)) for size in natural]

    def _drawn(self, columns: list[int], widths: list[int]) -> str:
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
        for column in columns:
            table.add_column(
                Text("\n".join(self._heading(column))),
                justify="left" if column < self.text_columns else "right",
                max_width=widths[column],
                overflow="fold",
            )
        for cells in self.rows:
            table.add_row(*(Text(one_line(cells[column])) for column in columns))
        console = Console(file=io.StringIO(), width=terminal_width(), record=True)
        console.print(table)
        return "\n".join(line.rstrip() for line in console.export_text().splitlines())


def column_groups(
    widths: list[int], width: int, gap: int, attached: Collection[int]
) -> Iterator[list[int]]:
    """Split the columns into groups that fit. Each group begins with the column of names."""
    group = [0]
    for column in (index for index in range(1, len(widths)) if index not in attached):
        new = [column, column + 1] if column + 1 in attached else [column]
        if group[1:] and sum(widths[index] + gap for index in group + new) - gap > width:
            yield group
            group = [0]
        group += new
    yield group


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


PREAMBLE = r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs}."
# These widths are in points, for 10 pt text. The two-column article class is among the narrowest.
_COLUMN, _PAGE, _GAP_POINTS, _LONGEST_NAME = 229, 469, 8, 170
_HEADING_LETTERS = 11  # A longer heading is broken.


@dataclass(frozen=True)
class Cell:
    """Holds one number of a table as text, with its spread and whether it is the best."""

    text: str
    spread: str = ""  # What follows a ±.
    is_best: bool = False


@dataclass(frozen=True)
class PaperColumn:
    """Holds one column of a `PaperTable`."""

    heading: str
    cells: list[Cell]
    above: tuple[str, ...] = ()  # The lines of a heading that it shares with its neighbours.
    is_attached: bool = False  # If so, it always stays beside the column before it.
    is_stressed: bool = False


@dataclass(frozen=True)
class PaperTable:
    """Holds a table with a row for each defense, which can be written as LaTeX or as text."""

    title: str
    names: list[str]
    columns: list[PaperColumn]

    def plain(self, *, with_spreads: bool = False) -> TextTable:
        def text(cell: Cell) -> str:
            return f"{cell.text} ± {cell.spread}" if with_spreads and cell.spread else cell.text

        columns = self.columns
        return TextTable(
            self.title,
            ["Defense", *(column.heading for column in columns)],
            [[name, *(text(c.cells[row]) for c in columns)] for row, name in enumerate(self.names)],
            stressed=next((column.heading for column in columns if column.is_stressed), None),
            attached=self._attached,
            above={index: column.above for index, column in enumerate(columns, 1) if column.above},
        )

    def latex(self, label: str, notes: str) -> str:
        """Return the table as LaTeX.

        Columns that do not fit go to a further block, so no text shrinks.
        """
        longest = max(map(_points, ["Defense", *self.names]))
        widths = [min(longest, _LONGEST_NAME), *map(self._width, self.columns)]
        names = "l" if longest <= _LONGEST_NAME else f"p{{{_LONGEST_NAME}pt}}"
        blocks = (
            self._tabular(names, [self.columns[index - 1] for index in group[1:]])
            for group in column_groups(widths, _PAGE, _GAP_POINTS, self._attached)
        )
        kind = "table" if sum(widths) + _GAP_POINTS * len(self.columns) <= _COLUMN else "table*"
        has_best = any(cell.is_best for column in self.columns for cell in column.cells)
        caption = f"{self.title}{', with the best in bold' if has_best else ''}. {notes}"
        lines = [
            rf"\begin{{{kind}}}",
            rf"\caption{_escaped(caption)}",
            rf"\label{{{label}}}",
            rf"\centering\setlength{{\tabcolsep}}{{{_GAP_POINTS // 2}pt}}\medskip",
            "\n\\par\\medskip\n".join(blocks),
            rf"\end{{{kind}}}",
        ]
        return "\n".join(lines)

    @property
    def _attached(self) -> frozenset[int]:
        return frozenset(
            index for index, column in enumerate(self.columns, 1) if column.is_attached
        )

    def _width(self, column: PaperColumn) -> int:
        figures = (f"{cell.text} ±{cell.spread}".rstrip(" ±") for cell in column.cells)
        sharing = sum(other.above == column.above for other in self.columns)
        above = max(map(_points, column.above), default=0) // sharing
        return max(above, *map(_points, [*_lines(column.heading), *figures]))

    def _tabular(self, names: str, columns: list[PaperColumn]) -> str:
        header = ["Defense", *(_stacked(_lines(column.heading), "r") for column in columns)]
        rows = zip(map(_escaped, self.names), *map(_figures, columns), strict=True)
        lines = [
            rf"\begin{{tabular}}{{@{{}}{names}{'r' * len(columns)}@{{}}}}",
            *(r"\toprule", *_shared_headings(columns), _row(header), r"\midrule"),
            *(*map(_row, rows), r"\bottomrule", r"\end{tabular}"),
        ]
        return "\n".join(lines)


def _shared_headings(columns: list[PaperColumn]) -> list[str]:
    if not any(column.above for column in columns):
        return []
    cells, rules, first = [""], "", 2
    for above, group in groupby(column.above for column in columns):
        count = len(list(group))
        cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_stacked(above, 'c')}}}")
        rules += rf"\cmidrule(l){{{first}-{first + count - 1}}}"
        first += count
    return [_row(cells), rules]


def _figures(column: PaperColumn) -> list[str]:
    """Write a column's figures, with the spreads padded so that the means line up."""
    longest, found = max(len(cell.spread) for cell in column.cells), []
    for cell in column.cells:
        text = rf"\textbf{_escaped(cell.text)}" if cell.is_best else _escaped(cell.text)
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
