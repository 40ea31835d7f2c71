"""The robustness audit. docs/audit.md describes the cascade and the warnings."""

from ._api import audit, audit_with_examples, curve
from ._report import AuditReport, compare

__all__ = ["AuditReport", "audit", "audit_with_examples", "compare", "curve"]
