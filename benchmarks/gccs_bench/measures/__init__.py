"""What goes with a figure: its budget, its interval and its warnings."""

from ._budgets import check_budgets
from ._intervals import (
    Comparison,
    Interval,
    accuracy_interval,
    class_weights,
    in_points,
    paired_difference,
)
from ._warnings import WarningRecord, first_of_each_kind

__all__ = [
    "Comparison",
    "Interval",
    "WarningRecord",
    "accuracy_interval",
    "check_budgets",
    "class_weights",
    "first_of_each_kind",
    "in_points",
    "paired_difference",
]
