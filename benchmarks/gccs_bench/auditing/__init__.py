"""The robustness audit. docs/method.md describes the cascade, and docs/audit.md the warnings."""

from ._api import audit, audit_as_it_is, curve, distances
from ._audit import Audit
from ._batches import Chunks
from ._opened import AuditedModel, audited_models
from ._targets import Targets
from ._toolkits import as_art_attack, as_torchattack
from ._transfer import transfer_matrix
from .attacks.model import ModelUnderAttack
from .attacks.schedule import EFFORTS
from .diagnosis.advice import TABLE_ADVICE
from .reporting.conclusion import Conclusion
from .reporting.distances import DistanceReport
from .reporting.files import RECORDS, audit_names, earlier_audit, replace_audit
from .reporting.findings import Findings, load_audit
from .reporting.plain_warnings import plain_warnings
from .reporting.records import (
    AUDIT_RECORD,
    COMPARISON_RECORD,
    ComparisonAtBudget,
    Difference,
    ModelComparison,
)
from .reporting.report import AuditReport, compare, twins_of
from .reporting.visibility import change_in_words, visibility

__all__ = [
    "AUDIT_RECORD",
    "COMPARISON_RECORD",
    "EFFORTS",
    "RECORDS",
    "TABLE_ADVICE",
    "Audit",
    "AuditReport",
    "AuditedModel",
    "Chunks",
    "ComparisonAtBudget",
    "Conclusion",
    "Difference",
    "DistanceReport",
    "Findings",
    "ModelComparison",
    "ModelUnderAttack",
    "Targets",
    "as_art_attack",
    "as_torchattack",
    "audit",
    "audit_as_it_is",
    "audit_names",
    "audited_models",
    "change_in_words",
    "compare",
    "curve",
    "distances",
    "earlier_audit",
    "load_audit",
    "plain_warnings",
    "replace_audit",
    "transfer_matrix",
    "twins_of",
    "visibility",
]
