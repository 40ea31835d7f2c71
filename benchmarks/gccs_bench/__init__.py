"""The robustness audit, and the table that compares GCCS with other defenses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .auditing.api import as_art_attack, as_torchattack, audit, curve, distances
    from .auditing.reports import AuditReport, DistanceReport, compare
    from .auditing.saving import load_audit
    from .hardening.pipeline import harden
    from .hardening.report import HardeningReport
    from .measures import Comparison
    from .models.opening import load
    from .tables.pipeline import TableReport, table

__all__ = [
    "AuditReport",
    "Comparison",
    "DistanceReport",
    "HardeningReport",
    "TableReport",
    "as_art_attack",
    "as_torchattack",
    "audit",
    "compare",
    "curve",
    "distances",
    "harden",
    "load",
    "load_audit",
    "table",
]

# Each name is imported on first use, since torch takes seconds and `gccs --help` does not need it.
_HOMES = {
    **dict.fromkeys(("audit", "curve", "distances"), "auditing.api"),
    **dict.fromkeys(("as_art_attack", "as_torchattack"), "auditing.api"),
    **dict.fromkeys(("AuditReport", "DistanceReport", "compare"), "auditing.reports"),
    **dict.fromkeys(("TableReport", "table"), "tables.pipeline"),
    "load_audit": "auditing.saving",
    "harden": "hardening.pipeline",
    "HardeningReport": "hardening.report",
    "Comparison": "measures",
    "load": "models.opening",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
