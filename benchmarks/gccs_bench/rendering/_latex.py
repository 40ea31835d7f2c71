"""Tables for a paper: at the text's own size, in one column or across two."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from pylatexenc.latexencode import unicode_to_latex

from ._text import TextTable, column_groups, one_line

PREAMBLE = r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs}."
# These widths are in points, for 10 pt text. The two-column article class is among the narrowest.
_COLUMN, _PAGE, _GAP, _LONGEST_NAME = 229, 469, 8, 170
_HEADING_LETTERS = 11  # A longer heading is broken.


@dataclass(frozen=True)
class Cell:
    text: str
    spread: str = ""  # What follows a ±.
    is_best: bool = False


@dataclass(frozen=True)
class PaperColumn:
    heading: str
    cells: list[Cell]
    above: tuple[str, ...] = ()  # The lines of a heading that it shares with its neighbours.
    is_attached: bool = False  # If so, it always stays beside the column before it.
    is_stressed: bool = False


@dataclass(frozen=True)
class PaperTable:
    title: str
    names: list[str]
    columns: list[PaperColumn]

    def plain(self, with_spreads: bool = False) -> TextTable:
        def text(cell: Cell) -> str:
            return f"{cell.text} ± {cell.spread}" if with_spreads and cell.spread else cell.text

        columns = self.columns
        return TextTable(
            self.title,
            ["Defense", *(column.heading for column in columns)],
            [[name, *(text(c.cells[at]) for c in columns)] for at, name in enumerate(self.names)],
            stressed=next((column.heading for column in columns if column.is_stressed), None),
            attached=self._attached,
            above={at: column.above for at, column in enumerate(columns, 1) if column.above},
        )

    def latex(self, label: str, notes: str) -> str:
        """Return the table as LaTeX.

        Columns that do not fit go to a further block, so no text shrinks.
        """
        longest = max(map(_points, ["Defense", *self.names]))
        widths = [min(longest, _LONGEST_NAME), *map(self._width, self.columns)]
        names = "l" if longest <= _LONGEST_NAME else f"p{{{_LONGEST_NAME}pt}}"
        blocks = (
            self._tabular(names, [self.columns[at - 1] for at in group[1:]])
            for group in column_groups(widths, _PAGE, _GAP, self._attached)
        )
        kind = "table" if sum(widths) + _GAP * len(self.columns) <= _COLUMN else "table*"
        has_best = any(cell.is_best for column in self.columns for cell in column.cells)
        caption = f"{self.title}{', with the best in bold' if has_best else ''}. {notes}"
        lines = [
            rf"\begin{{{kind}}}",
            rf"\caption{_escaped(caption)}",
            rf"\label{{{label}}}",
            rf"\centering\setlength{{\tabcolsep}}{{{_GAP // 2}pt}}\medskip",
            "\n\\par\\medskip\n".join(blocks),
            rf"\end{{{kind}}}",
        ]
        return "\n".join(lines)

    @property
    def _attached(self) -> frozenset[int]:
        return frozenset(at for at, column in enumerate(self.columns, 1) if column.is_attached)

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
