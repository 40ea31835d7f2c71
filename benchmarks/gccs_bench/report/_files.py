"""The report's files, which never replace anyone else's."""

from pathlib import Path

from ..figure_style import encoded
from ..output_files import OutputFiles, keep_copies
from ..results import Results, drawn_without_receipt, read_results
from ._records import csv_table
from ._text import latex_table, markdown_table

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
    for name, content in _drawn(results).items():
        OutputFiles(folder).write(name, content)


def claim_report_files(results_file: Path) -> None:
    """Refuse a folder in which the report would replace something of the user's."""
    files = OutputFiles(results_file.parent)
    foreign = {name: files.folder / name for name in FILES if files.is_foreign(name)}
    if not foreign:
        return
    # A folder may have been copied without its receipts, or be older than they are.
    drawn = _drawn(read_results(results_file))
    differing = [name for name, path in foreign.items() if path.read_bytes() != drawn.get(name)]
    if files.receipts.exists():
        files.refuse_foreign(differing)
    files.refuse_foreign(
        name for name in differing if not drawn_without_receipt(results_file, foreign[name])
    )
    if differing:  # Nothing tells whether the user has edited these.
        keep_copies(files.folder, differing)
    for name, path in foreign.items():
        files.acknowledge(name, path.read_bytes())


def _drawn(results: Results) -> dict[str, bytes]:
    from ._figures import draw  # matplotlib takes a second to import.
    from ._html import html_page

    if not results.runs and not results.tuning:
        return {}
    texts = {"table.md": markdown_table(results), "table.tex": latex_table(results)}
    figures = draw(results)
    if results.runs:
        pictures = {name: encoded(figure, "png") for name, figure in figures.items()}
        texts |= {"table.csv": csv_table(results), "report.html": html_page(results, pictures)}
    files = {name: text.encode() for name, text in texts.items()}
    return files | {f"{name}.pdf": encoded(figure, "pdf") for name, figure in figures.items()}
