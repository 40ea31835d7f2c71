"""What a table measured, and the file that keeps it. docs/table.md describes the format."""

from ._file import from_json, read_results, to_json, write_results
from ._protocol import AttackRecord, Column, DataRecord, Protocol, TuningPlan
from ._records import (
    AUDIT_VERSION,
    CLEAN,
    CLEAN_TOLERANCE,
    PROTOCOL_VERSION,
    WORST_CASE,
    Attacked,
    Curves,
    GaussianFit,
    Outcomes,
    OutputSummary,
    Results,
    Run,
    Samples,
    Trial,
    Tuning,
)

__all__ = [
    "AUDIT_VERSION",
    "CLEAN",
    "CLEAN_TOLERANCE",
    "PROTOCOL_VERSION",
    "WORST_CASE",
    "AttackRecord",
    "Attacked",
    "Column",
    "Curves",
    "DataRecord",
    "GaussianFit",
    "Outcomes",
    "OutputSummary",
    "Protocol",
    "Results",
    "Run",
    "Samples",
    "Trial",
    "Tuning",
    "TuningPlan",
    "from_json",
    "read_results",
    "to_json",
    "write_results",
]
