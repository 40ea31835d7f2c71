"""Finding a table's folder, and the results that it holds."""

import glob
import json
from contextlib import suppress
from pathlib import Path

from ..experiment import Experiment
from ..storage import OutputFolder, digest, from_json, to_json
from ._keys import changes_in, training_key, tuning_key
from ._plan import TablePlan
from ._records import Results
from ._results_file import RESULTS_RECORD

ANOTHER_FOLDER = "Change --out, or pass --overwrite to replace it."
_DEFAULT_PARENT = Path("runs")


def default_folder(plan: TablePlan) -> Path:
    """Return the folder for a command without --out.

    Its name comes from all that training and tuning depend on, so that commands which differ only
    in their attacks share it.
    """
    protocol = plan.protocol
    stem = Path(protocol.dataset).stem.replace(":", "-")  # Windows allows no colon.
    key = [training_key(protocol), tuning_key(protocol)]
    own = _DEFAULT_PARENT / f"{stem}-{digest(key)[:6]}"
    if own.exists() or plan.experiment.overwrite:
        return own
    # The name changes with the options that a release has, so go by what a folder holds.
    for path in sorted(_DEFAULT_PARENT.glob(glob.escape(stem) + "-" + "[0-9a-f]" * 6)):
        with suppress(OSError, ValueError):
            stored = RESULTS_RECORD.read(path / RESULTS_RECORD.file)
            is_tuned_alike = not changes_in(tuning_key, stored.protocol, protocol)
            may_retune = plan.experiment.retune or (
                stored.earlier_tuning and stored.protocol.settings.tuning == plan.settings.tuning
            )
            if not changes_in(training_key, stored.protocol, protocol) and (
                is_tuned_alike or may_retune
            ):
                return path
    return own


def stored_results(output: OutputFolder, experiment: Experiment) -> Results | None:
    """Return the folder's results, or None if it has none or they are to be overwritten.

    The main process reads them for all, since another host may have an older file in its cache.
    """

    def read() -> bytes:
        if experiment.overwrite or not (path := output.path / RESULTS_RECORD.file).exists():
            return b""
        try:
            return to_json(RESULTS_RECORD.read(path)).encode()
        except ValueError as error:
            raise ValueError(f"{error} {ANOTHER_FOLDER}") from error

    content = output.work.workers.from_main(read)
    if not content and experiment.reaudit:
        raise ValueError(
            f"{output.path} has no table to audit again. Repeat the table's own command, with its "
            "folder as --out."
        )
    return from_json(Results, json.loads(content)) if content else None
