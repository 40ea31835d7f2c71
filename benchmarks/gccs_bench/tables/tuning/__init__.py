"""Choosing each row's hyperparameters on validation images. docs/table.md has the rule."""

from ._search import as_tuned, needs_tuning
from ._shipped import SHIPPED_FOLDER
from ._trials import usual_repeats
from ._tuning import Tuner

__all__ = ["SHIPPED_FOLDER", "Tuner", "as_tuned", "needs_tuning", "usual_repeats"]
