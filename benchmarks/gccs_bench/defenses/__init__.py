"""Defenses: the parts that they are made of, and their names."""

from ._defense import ALL, BASELINE, FINE_TUNED, RATE_SETTING, SLIDES, Defense, built_in_parts
from ._kinds import EPS_SETTING, GRID_SIZE, Context, Loss
from ._network import RowNetwork

__all__ = [
    "ALL",
    "BASELINE",
    "EPS_SETTING",
    "FINE_TUNED",
    "GRID_SIZE",
    "RATE_SETTING",
    "SLIDES",
    "Context",
    "Defense",
    "Loss",
    "RowNetwork",
    "built_in_parts",
]
