"""Training a network with a defense."""

from ._loop import Outcome, correct, outputs, train
from ._replica import Replica
from ._schedule import fastest_precision, rate_factor
from ._selection import accuracy
from ._trainer import VALIDATION_SHARE, Trainer

__all__ = [
    "VALIDATION_SHARE",
    "Outcome",
    "Replica",
    "Trainer",
    "accuracy",
    "correct",
    "fastest_precision",
    "outputs",
    "rate_factor",
    "train",
]
