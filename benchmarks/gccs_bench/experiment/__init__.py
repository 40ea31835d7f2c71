"""One typed schema for the flags, config files, Python arguments, stored record and cache keys.

Nothing here imports torch, so that `--help` and a mistyped flag are answered at once.
"""

from ._commands import Experiment, ReportCommand, TrainCommand, TrainingCommand
from ._flags import add_flags
from ._model_commands import AuditCommand, HardenCommand
from ._reading import check_own_options, flag_name, read_options
from ._settings import OPTIMIZERS, Regime, Schedule, Settings, Training, TuningPlan
from ._shared import DEFAULT_TIMEOUT, Command, FileFormat, GivenWeights

__all__ = [
    "DEFAULT_TIMEOUT",
    "OPTIMIZERS",
    "AuditCommand",
    "Command",
    "Experiment",
    "FileFormat",
    "GivenWeights",
    "HardenCommand",
    "Regime",
    "ReportCommand",
    "Schedule",
    "Settings",
    "TrainCommand",
    "Training",
    "TrainingCommand",
    "TuningPlan",
    "add_flags",
    "check_own_options",
    "flag_name",
    "read_options",
]
