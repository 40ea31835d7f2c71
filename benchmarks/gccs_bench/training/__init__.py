"""Training a network with a defense."""

from ._augmentation import augment
from ._averaging import measure_batch_norm
from ._defaults import (
    fastest_precision,
    fine_tuning_rate,
    fitted_batch_size,
    rate_factor,
    safe_augmentation,
)
from ._history import (
    EpochRecord,
    History,
    history_figure,
    history_files,
    history_names,
    history_table,
    is_history,
    parsed_history,
)
from ._loop import TrainingOutcome, train
from ._replica import Replica
from ._selection import RobustScore, accuracy, collapse
from ._setup import build_trainer, configured_rows, usual_precision
from ._trainer import VALIDATION_SHARE, Trainer, row_schedule

__all__ = [
    "VALIDATION_SHARE",
    "EpochRecord",
    "History",
    "Replica",
    "RobustScore",
    "Trainer",
    "TrainingOutcome",
    "accuracy",
    "augment",
    "build_trainer",
    "collapse",
    "configured_rows",
    "fastest_precision",
    "fine_tuning_rate",
    "fitted_batch_size",
    "history_figure",
    "history_files",
    "history_names",
    "history_table",
    "is_history",
    "measure_batch_norm",
    "parsed_history",
    "rate_factor",
    "row_schedule",
    "safe_augmentation",
    "train",
    "usual_precision",
]
