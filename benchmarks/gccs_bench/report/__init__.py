"""Everything that is drawn from results.json."""

from pathlib import Path

from gccs_plugin.storage.files import write_atomically

from ..results import Results
from ._style import STYLE, encoded
from ._text import csv_table, latex_table, markdown_table, terminal_table

__all__ = ["FILES", "STYLE", "encoded", "terminal_table", "write_report"]

FILES = (
    "table.md",
    "table.tex",
    "table.csv",
    "report.html",
    "curves.pdf",
    "outputs.pdf",
    "trials.pdf",
    "trade-off.pdf",
)


def write_report(results: Results, folder: Path) -> None:
    from ._figures import draw  # matplotlib takes a second to import.
    from ._html import html_page

    texts = {"md": markdown_table, "tex": latex_table, "csv": csv_table}
    if not results.runs:  # Only picks, so far.
        del texts["csv"]
    for suffix, render in texts.items():
        write_atomically(folder / f"table.{suffix}", render(results).encode())
    figures = draw(results)
    for name, figure in figures.items():
        write_atomically(folder / f"{name}.pdf", encoded(figure, "pdf"))
    if not results.runs:
        return
    pictures = {name: encoded(figure, "png") for name, figure in figures.items()}
    write_atomically(folder / "report.html", html_page(results, pictures).encode())
