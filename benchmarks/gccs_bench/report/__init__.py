"""Everything that is drawn from results.json."""

from ..figure_style import STYLE, encoded
from ._files import FILES, claim_report_files, write_report
from ._records import table_records
from ._terminal import terminal_table

__all__ = [
    "FILES",
    "STYLE",
    "claim_report_files",
    "encoded",
    "table_records",
    "terminal_table",
    "write_report",
]
