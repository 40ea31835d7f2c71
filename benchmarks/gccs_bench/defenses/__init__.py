"""Defenses: the parts that they are made of, and their names."""

from ._defense import ALL, BASELINE, FINE_TUNED, RATE_SETTING, SLIDES, Defense, built_in_parts
from ._fingerprints import UserCode
from ._kinds import EPS_SETTING, GRID_SIZE, Context, Loss
from ._needs import Need, needs_of_data, needs_of_rows, refuse_moot_training, refuse_unmet_needs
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
    "Need",
    "RowNetwork",
    "UserCode",
    "built_in_parts",
    "needs_of_data",
    "needs_of_rows",
    "refuse_moot_training",
    "refuse_unmet_needs",
]
