"""report.html."""

from ..rendering import page
from ._report import HardeningReport


def hardening_page(report: HardeningReport, figure: bytes | None) -> bytes:
    tables = [report._test_table(), report._class_table()] if report.after else []
    return page("hardening", report=report, tables=[*tables, report._trade_off()], figure=figure)
