"""The robustness audit, and the table that compares GCCS with other defenses."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .auditing import (
        AuditReport,
        DistanceReport,
        as_art_attack,
        as_torchattack,
        audit,
        compare,
        curve,
        distances,
        load_audit,
    )
    from .hardening import HardeningReport, harden
    from .measures import Comparison
    from .models import load
    from .tables import TableReport, table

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
    **dict.fromkeys(("AuditReport", "audit", "compare", "curve"), "auditing"),
    **dict.fromkeys(("DistanceReport", "distances", "load_audit"), "auditing"),
    **dict.fromkeys(("as_art_attack", "as_torchattack"), "auditing"),
    **dict.fromkeys(("TableReport", "table"), "tables"),
    **dict.fromkeys(("HardeningReport", "harden"), "hardening"),
    "Comparison": "measures",
    "load": "models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
