"""Training a network with a defense."""

from ._loop import (
    AUGMENTATIONS,
    OPTIMIZERS,
    Outcome,
    Schedule,
    correct,
    fastest_precision,
    outputs,
    rate_factor,
    train,
)
from ._trainer import VALIDATION_SHARE, Setup, Trainer

__all__ = [
    "AUGMENTATIONS",
    "OPTIMIZERS",
    "VALIDATION_SHARE",
    "Outcome",
    "Schedule",
    "Setup",
    "Trainer",
    "correct",
    "fastest_precision",
    "outputs",
    "rate_factor",
    "train",
]
