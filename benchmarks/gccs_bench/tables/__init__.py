"""A table of defenses: tune, train, attack, report. `_pipeline.py` has the whole run."""

from ._analysis import describe_outputs
from ._api import table
from ._pipeline import TableReport, run_table
from ._records import Outcomes
from ._redrawing import redraw
from ._results_file import RESULTS_RECORD
from .tuning import SHIPPED_FOLDER

__all__ = [
    "RESULTS_RECORD",
    "SHIPPED_FOLDER",
    "Outcomes",
    "TableReport",
    "describe_outputs",
    "redraw",
    "run_table",
    "table",
]
