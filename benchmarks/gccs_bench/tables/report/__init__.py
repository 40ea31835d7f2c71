"""Everything that is drawn from results.json."""

from ._csv import table_records
from ._files import REPORT_FILES, report_files, terminal_table

__all__ = ["REPORT_FILES", "report_files", "table_records", "terminal_table"]
