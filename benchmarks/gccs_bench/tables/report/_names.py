"""What the report's files are called."""

from ...storage import OutputFolder
from .._records import WORST_CASE, Results
from ._columns import slug

SLIDES_FIGURE = "tgsm-and-worst-case"
REPORT_FILES = (
    *("table.md", "table.tex", "table.csv", "report.html"),
    *(f"{name}.pdf" for name in ("curves", "outputs", "trials", SLIDES_FIGURE)),
)


def curve_figure(name: str) -> str:
    return f"curve-{slug(name)}"


def curve_files(results: Results) -> list[str]:
    """Return the names of the curves' files, which depend on the table's attacks."""
    names = (WORST_CASE, *(column.name for column in results.columns))
    return [f"{curve_figure(name)}.pdf" for name in names if results.protocol.settings.curve_images]


def own_report_files(output: OutputFolder) -> list[str]:
    """Return the files of an earlier report, which would contradict a new one if they stayed."""
    curves = sorted(path.name for path in output.path.glob("curve-*.pdf"))
    # Earlier releases also drew trade-off.pdf.
    return [name for name in (*REPORT_FILES, "trade-off.pdf", *curves) if output.is_own(name)]
