"""The robustness audit. docs/audit.md describes the cascade and the warnings."""

from ._api import audit, audit_with_examples, curve
from ._files import prepare_folder, save_reports
from ._gradient import ascend_margin
from ._model import ModelUnderAttack
from ._report import AuditReport, compare
from ._schedule import DEFAULT_EFFORT, EFFORTS, Course
from ._search import Search

__all__ = [
    "DEFAULT_EFFORT",
    "EFFORTS",
    "AuditReport",
    "Course",
    "ModelUnderAttack",
    "Search",
    "ascend_margin",
    "audit",
    "audit_with_examples",
    "compare",
    "curve",
    "prepare_folder",
    "save_reports",
]
