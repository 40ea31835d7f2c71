"""The robustness audit. docs/audit.md describes the cascade and the warnings."""

from ._api import audit, audit_with_examples, curve
from ._files import prepare_folder, save_reports
from ._gradient import ascend_margin
from ._model import ModelUnderAttack
from ._report import AuditReport, compare
from ._search import Search

__all__ = [
    "AuditReport",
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
