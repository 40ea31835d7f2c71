"""Defenses: the parts that they are made of, and their names."""

from ._defense import ALL, BASELINE, FINE_TUNED, RATE_SETTING, SLIDES, Defense, built_in_parts
from ._kinds import (
    EPS_SETTING,
    GRID_SIZE,
    PARTS,
    Context,
    Criterion,
    Loss,
    Objective,
    Part,
    Penalty,
    Setting,
)

__all__ = [
    "ALL",
    "BASELINE",
    "EPS_SETTING",
    "FINE_TUNED",
    "GRID_SIZE",
    "PARTS",
    "RATE_SETTING",
    "SLIDES",
    "Context",
    "Criterion",
    "Defense",
    "Loss",
    "Objective",
    "Part",
    "Penalty",
    "Setting",
    "built_in_parts",
]
