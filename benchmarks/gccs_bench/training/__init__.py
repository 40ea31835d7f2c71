"""Training a network with a defense."""

from ._augmentation import AUGMENTATIONS
from ._loop import Outcome, correct, outputs, train
from ._replica import Replica
from ._schedule import OPTIMIZERS, Schedule, fastest_precision, rate_factor
from ._selection import accuracy
from ._trainer import VALIDATION_SHARE, Setup, Trainer

__all__ = [
    "AUGMENTATIONS",
    "OPTIMIZERS",
    "VALIDATION_SHARE",
    "Outcome",
    "Replica",
    "Schedule",
    "Setup",
    "Trainer",
    "accuracy",
    "correct",
    "fastest_precision",
    "outputs",
    "rate_factor",
    "train",
]
