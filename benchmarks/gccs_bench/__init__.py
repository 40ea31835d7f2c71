"""The robustness audit, and the table that compares GCCS with other defenses."""

from ._audit import AuditReport, audit, compare, curve
from ._checkpoints import load
from ._statistics import Comparison

__all__ = ["AuditReport", "Comparison", "audit", "compare", "curve", "load"]
