"""Everything that is drawn from results.json."""

from ._choice import chosen_columns, with_rows
from ._csv import table_records
from ._files import report_files, terminal_table
from ._joining import JoinedTable
from ._names import REPORT_FILES, curve_files, own_report_files

__all__ = [
    "REPORT_FILES",
    "JoinedTable",
    "chosen_columns",
    "curve_files",
    "own_report_files",
    "report_files",
    "table_records",
    "terminal_table",
    "with_rows",
]
