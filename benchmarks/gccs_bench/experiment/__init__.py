"""One typed schema for the flags, config files, Python arguments, stored record and cache keys.

Nothing here imports torch, so that `--help` and a mistyped flag are answered at once.
"""

from ._commands import Attacks, Experiment, ReportCommand, TrainCommand, TrainingCommand
from ._flags import add_flags
from ._model_commands import AuditCommand, HardenCommand, HardenOptions
from ._presets import PRESETS
from ._reading import check_own_options, flag_name, read_options
from ._settings import (
    OPTIMIZERS,
    Measuring,
    Normalization,
    Regime,
    Schedule,
    Settings,
    Training,
    TuningPlan,
)
from ._shared import DEFAULT_TIMEOUT, Command, FileFormat, Validation
from ._user_code import (
    OUR_PACKAGES,
    file_digest,
    import_object,
    is_library,
    reload_edited_modules,
    source_digest,
)
from ._values import Size

__all__ = [
    "DEFAULT_TIMEOUT",
    "OPTIMIZERS",
    "OUR_PACKAGES",
    "PRESETS",
    "Attacks",
    "AuditCommand",
    "Command",
    "Experiment",
    "FileFormat",
    "HardenCommand",
    "HardenOptions",
    "Measuring",
    "Normalization",
    "Regime",
    "ReportCommand",
    "Schedule",
    "Settings",
    "Size",
    "TrainCommand",
    "Training",
    "TrainingCommand",
    "TuningPlan",
    "Validation",
    "add_flags",
    "check_own_options",
    "file_digest",
    "flag_name",
    "import_object",
    "is_library",
    "read_options",
    "reload_edited_modules",
    "source_digest",
]
