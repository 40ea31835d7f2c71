"""The robustness audit. docs/audit.md describes the cascade and the warnings."""

from ._api import audit, audit_with_examples, curve
from .attacking.gradient import ascend_margin
from .attacking.model import ModelUnderAttack
from .attacking.schedule import DEFAULT_EFFORT, EFFORTS, StepSchedule
from .attacking.search import Search
from .reporting.files import prepare_folder
from .reporting.report import AuditReport, compare, save_reports

__all__ = [
    "DEFAULT_EFFORT",
    "EFFORTS",
    "AuditReport",
    "ModelUnderAttack",
    "Search",
    "StepSchedule",
    "ascend_margin",
    "audit",
    "audit_with_examples",
    "compare",
    "curve",
    "prepare_folder",
    "save_reports",
]
