"""Tables for a terminal, Markdown and CSV. Users' text stays text in each."""

import csv
import io
import re
import shutil
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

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
        rule = ["---" if at < self.text_columns else "---:" for at in range(len(self.header))]
        headings = [", ".join(self._heading(at)) for at in range(len(self.header))]
        header, *rows = (list(map(markdown_text, row)) for row in (headings, *self.rows))
        lines = (f"| {' | '.join(row)} |" for row in (header, rule, *rows))
        return "\n".join([f"# {markdown_text(self.title)}", "", *lines])

    def _heading(self, at: int) -> list[str]:
        return [one_line(text) for text in (*self.above.get(at, ()), self.header[at])]

    def _widths(self, width: int) -> list[int]:
        natural = [
            max(map(cell_len, [*self._heading(at), *(one_line(row[at]) for row in self.rows)]))
            for at in range(len(self.header))
        ]
        if sum(natural) + _GAP * (len(natural) - 1) <= width:
            return natural
        return [min(size, int(_NAME_SHARE * width)) for size in natural]

    def _drawn(self, columns: list[int], widths: list[int]) -> str:
        table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
        for at in columns:
            table.add_column(
                Text("\n".join(self._heading(at))),
                justify="left" if at < self.text_columns else "right",
                max_width=widths[at],
                overflow="fold",
            )
        for cells in self.rows:
            table.add_row(*(Text(one_line(cells[at])) for at in columns))
        console = Console(file=io.StringIO(), width=terminal_width(), record=True)
        console.print(table)
        return "\n".join(line.rstrip() for line in console.export_text().splitlines())


def column_groups(
    widths: list[int], width: int, gap: int, attached: Collection[int]
) -> Iterator[list[int]]:
    """Split the columns into groups that fit. Each group begins with the column of names."""
    group = [0]
    for column in (at for at in range(1, len(widths)) if at not in attached):
        new = [column, column + 1] if column + 1 in attached else [column]
        if group[1:] and sum(widths[at] + gap for at in group + new) - gap > width:
            yield group
            group = [0]
        group += new
    yield group


def terminal_width() -> int:
    return max(_NARROWEST, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))


def wrapped(text: str, indent: str = "", split_words: bool = True, width: int | None = None) -> str:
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
