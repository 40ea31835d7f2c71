"""A table's folder: finding it, reading its results and writing its files."""

import glob
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..options.commands import Experiment
from ..rendering.progress import note
from ..storage.output import Content, OutputFolder
from ..storage.records import digest, from_json, to_json
from ..training.history import history_names
from .plan import TablePlan
from .records import Results, Run, changes
from .report.columns import REPORT_FILES, curve_files, own_report_files
from .report.files import report_files
from .results_file import RESULTS_RECORD
from .runs import Job, RunStages


class TableFolder:
    """Writes a table to its folder, and deletes only the files that a table wrote there."""

    def __init__(self, output: OutputFolder, given: Sequence[str]) -> None:
        """Open the folder. `given` names the user's models, which must never be deleted."""
        self.output, self.given = output, {Path(model).expanduser().resolve() for model in given}
        self.grows = self.replaces = False
        self.written: set[str] = set()
        self.old: list[str] = []  # The files of the runs that the folder has.
        with suppress(FileNotFoundError, ValueError):
            self.old = _files_of(RESULTS_RECORD.read(output.path / RESULTS_RECORD.file).runs)

    def claim(self, jobs: Sequence[Job], results: Results) -> None:
        """Raise before any work if the table would overwrite or delete a file of the user's."""
        new = [name for job in jobs if job.stored is None for name in job.file_names]
        self.output.claim([RESULTS_RECORD.file, *REPORT_FILES, *curve_files(results), *new])
        staying = _files_of(job.stored for job in jobs if job.stored)
        self._spare_given({*new, *self.old} - set(staying))

    def begin(self, *, replaces: bool, has_pending: bool) -> None:
        """Choose whether to write run by run, or only once the whole table is finished.

        Only a new table is written run by run. `replaces` says whether any stored figure will be
        replaced, and `has_pending` whether `--tune-only` has left runs to repeat.
        """
        output = self.output
        names = [*REPORT_FILES, RESULTS_RECORD.file] if output.overwrite else REPORT_FILES
        is_reported = any((output.path / name).exists() for name in names)
        self.replaces = replaces
        self.grows = output.work.workers.is_main and not (is_reported or replaces or has_pending)

    def add_finished(self, stages: RunStages) -> None:
        """Write the runs that are finished, if the table is written run by run."""
        if self.grows:
            self._write(stages.so_far(), stages, {})

    def publish(self, results: Results, stages: RunStages) -> None:
        """Write the whole table, and remove what an earlier one wrote that would contradict it."""
        output = self.output
        outdated = sorted(set(self.old) - set(_files_of(results.runs)))
        outdated += [*REPORT_FILES, *own_report_files(output)]
        obsolete = [name for name in outdated if not output.is_foreign(name)]
        self._spare_given(obsolete)
        if kept := self._write(results, stages, report_files(results), obsolete):
            note(f"The earlier results are kept in {kept}.")

    def _write(
        self,
        results: Results,
        stages: RunStages,
        report: Mapping[str, bytes],
        obsolete: Sequence[str] = (),
    ) -> Path | None:
        files: dict[str, Content] = {RESULTS_RECORD.file: RESULTS_RECORD.encoded(results), **report}
        for job in stages.jobs[: len(results.runs)]:
            if job.file_names[0] not in self.written:
                files |= stages.new_files(job)
        staying = [name for name in _files_of(results.runs) if name not in files]
        kept = self.output.replace(files, obsolete, keeps_earlier=self.replaces, staying=staying)
        self.written |= files.keys()
        return kept

    def _spare_given(self, doomed: Iterable[str]) -> None:
        """Raise if one of the files to be deleted is a model that the user gave."""
        for path in (self.output.path / name for name in doomed):
            if path.resolve() in self.given:
                raise ValueError(f"This command would delete {path}. Copy it elsewhere first.")


def _files_of(runs: Iterable[Run]) -> list[str]:
    checkpoints = filter(None, (run.stored_checkpoint for run in runs))
    return [name for checkpoint in checkpoints for name in (checkpoint, *history_names(checkpoint))]


ANOTHER_FOLDER = "Change --out, or pass --overwrite to replace it."
_DEFAULT_PARENT = Path("runs")


def default_folder(plan: TablePlan) -> Path:
    """Return the folder for a command without --out.

    Its name comes from all that training and tuning depend on, so that commands which differ only
    in their attacks share it.
    """
    protocol = plan.protocol
    stem = Path(protocol.dataset).stem.replace(":", "-")  # Windows allows no colon.
    training, tuning = protocol.training_key(), protocol.tuning_key()
    own = _DEFAULT_PARENT / f"{stem}-{digest([training, tuning])[:6]}"
    if own.exists() or plan.experiment.overwrite:
        return own
    # The name changes with the options that a release has, so go by what a folder holds.
    for path in sorted(_DEFAULT_PARENT.glob(glob.escape(stem) + "-" + "[0-9a-f]" * 6)):
        with suppress(OSError, ValueError):
            stored = RESULTS_RECORD.read(path / RESULTS_RECORD.file)
            is_trained_alike = not changes(stored.protocol.training_key(), training)
            is_tuned_alike = not changes(stored.protocol.tuning_key(), tuning)
            is_same_mode = stored.protocol.settings.tuning == protocol.settings.tuning
            may_retune = plan.experiment.retune or (stored.earlier_tuning and is_same_mode)
            if is_trained_alike and (is_tuned_alike or may_retune):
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
