"""A table's files: results.json, the checkpoints and the report."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ..rendering import note
from ..storage import Content, OutputFolder
from ..training import history_names
from ._records import Results, Run, stored_checkpoint
from ._results_file import RESULTS_RECORD
from ._runs import Job, RunStages
from .report import REPORT_FILES, curve_files, own_report_files, report_files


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
        """Refuse, before any work, whatever would cost the user a file."""
        new = [name for job in jobs if job.stored is None for name in job.file_names]
        self.output.claim([RESULTS_RECORD.file, *REPORT_FILES, *curve_files(results), *new])
        staying = _files_of(job.stored for job in jobs if job.stored)
        self._spare_given({*new, *self.old} - set(staying))

    def begin(self, *, replaces: bool, has_pending: bool) -> None:
        """Choose how to write. `replaces` says whether any stored figure gives way to a new one.

        A new table grows run by run. Any other is replaced only when the new one is whole.
        """
        output = self.output
        names = [*REPORT_FILES, RESULTS_RECORD.file] if output.overwrite else REPORT_FILES
        is_reported = any((output.path / name).exists() for name in names)
        self.replaces = replaces
        self.grows = output.work.workers.is_main and not (is_reported or replaces or has_pending)

    def add_finished(self, stages: RunStages) -> None:
        """Write the runs up to the first unfinished one, so that timing never changes the order."""
        if self.grows:
            runs = list(filter(None, takewhile(bool, map(stages.finished, stages.jobs))))
            self._write(replace(stages.results, runs=runs), stages, {})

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
        for path in (self.output.path / name for name in doomed):
            if path.resolve() in self.given:
                raise ValueError(f"This command would delete {path}. Copy it elsewhere first.")


def _files_of(runs: Iterable[Run]) -> list[str]:
    checkpoints = filter(None, map(stored_checkpoint, runs))
    return [name for checkpoint in checkpoints for name in (checkpoint, *history_names(checkpoint))]
