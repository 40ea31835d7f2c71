"""The command `gccs report`, which redraws or joins the reports of finished tables."""

from ..options.commands import ReportCommand
from ..options.parsing import check_own_options
from ..tables.report.joining import redraw


def run(options: ReportCommand, command_line: str) -> str:
    check_own_options(options, ())
    return redraw(options)
