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
from ._results_file import RESULTS_RECORD, leftover_work
from ._runs import Job, RunStages
from .report import REPORT_FILES, curve_files, own_report_files, report_files


class TableFolder:
    def __init__(self, output: OutputFolder, given: Sequence[str]) -> None:
        """`given` are the user's models, which must outlive this command wherever they lie."""
        self.output, self.given = output, {Path(one).expanduser().resolve() for one in given}
        self.written: set[str] = set()
        self.old: list[str] = []  # The files of the runs that the folder has.
        with suppress(FileNotFoundError, ValueError):
            self.old = _files_of(RESULTS_RECORD.read(output.path / RESULTS_RECORD.file).runs)

    @property
    def is_unreported(self) -> bool:
        names = [*REPORT_FILES, RESULTS_RECORD.file] if self.output.overwrite else REPORT_FILES
        return not any((self.output.path / name).exists() for name in names)

    def claim(self, jobs: Sequence[Job], results: Results) -> None:
        """Refuse, before any work, whatever would cost the user a file."""
        new = [name for job in jobs if job.stored is None for name in job.file_names]
        self.output.claim([RESULTS_RECORD.file, *REPORT_FILES, *curve_files(results), *new])
        staying = _files_of(job.stored for job in jobs if job.stored)
        self._spare_given({*new, *self.old} - set(staying))

    def add_finished(self, results: Results, stages: RunStages) -> None:
        """Up to the first run that is unfinished, so that their order never depends on timing."""
        runs = list(filter(None, takewhile(bool, map(stages.finished, stages.jobs))))
        self._write(replace(results, runs=runs), stages, {})

    def publish(self, results: Results, stages: RunStages, keeps_earlier: bool) -> None:
        output = self.output
        obsolete = sorted(set(self.old) - set(_files_of(results.runs)))
        obsolete += [name for name in leftover_work(output.path) if not output.is_foreign(name)]
        obsolete += own_report_files(output)
        self._spare_given(obsolete)
        report = report_files(results)
        if kept := self._write(results, stages, report, [*REPORT_FILES, *obsolete], keeps_earlier):
            note(f"The earlier results are kept in {kept}.")

    def _write(
        self,
        results: Results,
        stages: RunStages,
        report: Mapping[str, bytes],
        obsolete: Sequence[str] = (),
        keeps_earlier: bool = False,
    ) -> Path | None:
        files: dict[str, Content] = {RESULTS_RECORD.file: RESULTS_RECORD.encoded(results), **report}
        for job in stages.jobs[: len(results.runs)]:
            if job.file_names[0] not in self.written:
                files |= stages.new_files(job)
        staying = [name for name in _files_of(results.runs) if name not in files]
        kept = self.output.replace(files, obsolete, keeps_earlier, staying)
        self.written |= files.keys()
        return kept

    def _spare_given(self, doomed: Iterable[str]) -> None:
        for path in (self.output.path / name for name in doomed):
            if path.resolve() in self.given:
                raise ValueError(f"This command would delete {path}. Copy it elsewhere first.")


def _files_of(runs: Iterable[Run]) -> list[str]:
    checkpoints = filter(None, map(stored_checkpoint, runs))
    return [name for one in checkpoints for name in (one, *history_names(one))]
