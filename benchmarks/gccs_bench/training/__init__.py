"""Training a network with a defense."""

from ._augmentation import augment
from ._batch_norm import measure_batch_norm
from ._defaults import fine_tuning_rate, fitted_batch_size, fitted_schedule, safe_augmentation
from ._history import (
    HISTORY_COLUMNS,
    EpochRecord,
    History,
    history_figure,
    history_files,
    history_paths,
    history_table,
)
from ._loop import Outcome, correct, outputs, train
from ._replica import Replica
from ._schedule import fastest_precision, rate_factor
from ._selection import RobustScore, accuracy, collapse
from ._trainer import VALIDATION_SHARE, Trainer

__all__ = [
    "HISTORY_COLUMNS",
    "VALIDATION_SHARE",
    "EpochRecord",
    "History",
    "Outcome",
    "Replica",
    "RobustScore",
    "Trainer",
    "accuracy",
    "augment",
    "collapse",
    "correct",
    "fastest_precision",
    "fine_tuning_rate",
    "fitted_batch_size",
    "fitted_schedule",
    "history_figure",
    "history_files",
    "history_paths",
    "history_table",
    "measure_batch_norm",
    "outputs",
    "rate_factor",
    "safe_augmentation",
    "train",
]
