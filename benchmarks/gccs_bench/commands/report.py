"""`gccs report`."""

from ..experiment import ReportCommand, check_own_options
from ..tables import redraw


def run(options: ReportCommand, command_line: str) -> str:
    check_own_options(options, ())
    return redraw(options)
