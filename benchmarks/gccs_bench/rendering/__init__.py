"""Pages, text tables, figures and progress."""

from ._figures import STYLE, encoded, styled
from ._latex import PREAMBLE, Cell, PaperColumn, PaperTable
from ._pages import page
from ._progress import Meter, collect_notes, note, showing_progress, tick, ticking, ticks, track
from ._text import BLANK, TextTable, csv_file, csv_text, markdown_text, one_line, wrapped

__all__ = [
    "BLANK",
    "PREAMBLE",
    "STYLE",
    "Cell",
    "Meter",
    "PaperColumn",
    "PaperTable",
    "TextTable",
    "collect_notes",
    "csv_file",
    "csv_text",
    "encoded",
    "markdown_text",
    "note",
    "one_line",
    "page",
    "showing_progress",
    "styled",
    "tick",
    "ticking",
    "ticks",
    "track",
    "wrapped",
]
