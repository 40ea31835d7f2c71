"""What a table measured, and the file that keeps it. docs/formats.md describes the format."""

from ._file import RESULTS_FILE, digest, from_json, read_results, to_json, write_results
from ._older_formats import WEAK_AUDIT, bare_weights, drawn_without_receipt
from ._protocol import Column, DataRecord, Protocol
from ._records import (
    AUDIT_VERSION,
    CLEAN,
    PROTOCOL_VERSION,
    WORST_CASE,
    Attacked,
    Curves,
    GaussianFit,
    Hyperparameters,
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
    "PROTOCOL_VERSION",
    "RESULTS_FILE",
    "WEAK_AUDIT",
    "WORST_CASE",
    "Attacked",
    "Column",
    "Curves",
    "DataRecord",
    "GaussianFit",
    "Hyperparameters",
    "Outcomes",
    "OutputSummary",
    "Protocol",
    "Results",
    "Run",
    "Samples",
    "Trial",
    "Tuning",
    "bare_weights",
    "digest",
    "drawn_without_receipt",
    "from_json",
    "read_results",
    "to_json",
    "write_results",
]
