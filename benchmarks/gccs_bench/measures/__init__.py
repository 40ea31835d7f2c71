"""What goes with a figure: its budget, its interval and its warnings."""

from ._budgets import LEVELS, budget_text, check_budgets, eps_text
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
    "LEVELS",
    "Comparison",
    "Interval",
    "WarningRecord",
    "accuracy_interval",
    "budget_text",
    "check_budgets",
    "class_weights",
    "eps_text",
    "first_of_each_kind",
    "in_points",
    "paired_difference",
]
