"""The short table, fitted to a terminal. The files have the rest."""

import io
import shutil
import textwrap
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..plain_text import one_line
from ..results import Results
from ._layout import Block
from ._reading import actions, findings
from ._short_table import short_blocks

_WIDEST, _NARROWEST = 100, 30
_GAP = 2
_NAME_SHARE = 0.4  # Of the width. A longer name wraps.


def terminal_table(results: Results, folder: Path) -> str:
    width = max(_NARROWEST, min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST))
    report = folder / ("report.html" if results.runs else "table.md")
    lines = []
    for block in short_blocks(results):
        lines += [_wrapped(block.title, width), ""]
        lines += [_drawn(block, columns, width) for columns in _column_groups(block, width)]
    lines += filter(None, [_wrapped(" ".join(findings(results)), width)])
    lines += [_wrapped(f"Warning: {text}", width, "  ") for text in actions(results)]
    # A path stays in one piece, so that it can be copied.
    lines.append(_wrapped(f"The full report is {report}", width, split_words=False))
    return "\n".join(lines)


def _widths(block: Block, width: int) -> list[int]:
    columns = zip(block.header, *block.cells, strict=True)
    natural = [max(cell_len(one_line(cell)) for cell in column) for column in columns]
    if sum(natural) + _GAP * (len(natural) - 1) <= width:
        return natural
    return [min(size, int(_NAME_SHARE * width)) for size in natural]


def _column_groups(block: Block, width: int) -> Iterator[list[int]]:
    """Columns that do not fit go to a further table, which repeats the names."""
    widths, group = _widths(block, width), [0]
    for column in range(1, len(widths)):
        if group[1:] and sum(widths[at] + _GAP for at in group) + widths[column] > width:
            yield group
            group = [0]
        group.append(column)
    yield group


def _drawn(block: Block, columns: list[int], width: int) -> str:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    widths = _widths(block, width)
    for at in columns:
        table.add_column(
            Text(one_line(block.header[at])),
            justify="left" if at == 0 or block.header[at] == "Selected" else "right",
            max_width=widths[at],
            overflow="fold",
        )
    for cells in block.cells:
        table.add_row(*(Text(one_line(cells[at])) for at in columns))
    console = Console(file=io.StringIO(), width=width, record=True)
    console.print(table)
    return "".join(f"{line.rstrip()}\n" for line in console.export_text().splitlines())


def _wrapped(text: str, width: int, indent: str = "", split_words: bool = True) -> str:
    return textwrap.fill(
        one_line(text),
        width,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=split_words,
    )
