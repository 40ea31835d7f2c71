"""The robustness audit, and the table that compares GCCS with other defenses."""

from .auditing import AuditReport, audit, compare, curve
from .checkpoints import load
from .statistics import Comparison

__all__ = ["AuditReport", "Comparison", "audit", "compare", "curve", "load"]
