"""Tuning, training and attacking every row of a table. docs/table.md has the protocol."""

from ._analysis import describe_outputs
from ._api import TableReport, run_experiment, table
from ._shipped import SHIPPED_FOLDER

__all__ = ["SHIPPED_FOLDER", "TableReport", "describe_outputs", "run_experiment", "table"]
