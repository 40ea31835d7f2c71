"""The robustness audit. docs/audit.md describes the cascade and the warnings."""

from ._api import audit, audit_as_it_is, audit_with_examples, curve
from ._audit import Audit
from ._batches import Chunks
from .attacking.gradient import ascend_margin
from .attacking.model import ModelUnderAttack
from .attacking.schedule import DEFAULT_EFFORT, EFFORTS, StepSchedule
from .attacking.search import Search
from .diagnosing import input_check
from .reporting.files import prepare_folder
from .reporting.provenance import Provenance, preprocessing_record
from .reporting.report import AuditReport, compare, save_reports

__all__ = [
    "DEFAULT_EFFORT",
    "EFFORTS",
    "Audit",
    "AuditReport",
    "Chunks",
    "ModelUnderAttack",
    "Provenance",
    "Search",
    "StepSchedule",
    "ascend_margin",
    "audit",
    "audit_as_it_is",
    "audit_with_examples",
    "compare",
    "curve",
    "input_check",
    "prepare_folder",
    "preprocessing_record",
    "save_reports",
]
