"""The whole table: check, tune, train, attack, and keep results.json up to date."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..defenses import BASELINE, FINE_TUNED, Defense
from ..progress import note, track
from ..report import FILES, claim_report_files, write_report
from ..results import Results, Tuning, from_json, to_json
from ..user_code import is_unchanged
from ..workers import Workers
from ._folder import Folder
from ._given import GivenFile
from ._joining import ADVICE, joined, placed, same_loss
from ._lock import held
from ._pieces import Pieces
from ._reaudit import reaudit
from ._rows import Job, RowRunner
from ._search import needs_tuning
from ._shipped import shipped_searches
from ._table import Table
from ._trials import TrialRunner
from ._tuning import Tuner


def run_table(table: Table, command: str, workers: Workers) -> tuple[Path, Results]:
    table, path = placed(table)
    if table.defenses and workers.is_main:
        note(table.trainer.describe())
    fresh = table.before_measuring(command)
    folder = Folder(path, workers, [file.path for file in table.checkpoints])
    if table.experiment.reaudit:
        return path, reaudit(table, fresh, folder, workers)
    run = _TableRun(table, folder, Pieces(path, fresh.protocol, workers), workers)
    workers.barrier()  # Everyone has read what the main process is about to rewrite.
    with ExitStack() as stack:
        if workers.is_main:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(held(path))
            folder.write(run.opened(fresh))
            run.pieces.path.mkdir(parents=True, exist_ok=True)
        results = run.read_together()
        workers.visible(run.pieces.path)
        results = run.tuned(results)
        if not table.experiment.tune_only:
            run.measure(results)
        if workers.is_main:
            claim_report_files(folder.results_file)  # The user may have added one meanwhile.
            write_report(folder.read(), path)
        return path, run.read_together()


@dataclass(frozen=True)
class _TableRun:
    table: Table
    folder: Folder
    pieces: Pieces
    workers: Workers

    def read_together(self) -> Results:
        """As the main process sees them: another host may have an older file in its cache."""
        content = self.workers.from_main(lambda: to_json(self.folder.read()).encode())
        return from_json(Results, json.loads(content))

    def opened(self, fresh: Results) -> Results:
        """The folder's results, after every check that this run may add to them."""
        folder, experiment, results = self.folder, self.table.experiment, fresh
        if experiment.overwrite:
            folder.clear()
        if folder.results_file.exists():
            try:
                stored = folder.read()
            except ValueError as error:
                raise ValueError(f"{error} {ADVICE}") from error
            results = joined(self.table, fresh, stored, folder.path)
        self._check_unchanged([*self.table.trained_rows(), *self.table.checkpoints], results)
        if not experiment.overwrite:
            recorded = {run.checkpoint for run in results.runs}
            wanted = (job.checkpoint for job in self._requested())
            folder.files.refuse_foreign(name for name in wanted if name not in recorded)
        if not folder.results_file.exists():
            folder.files.refuse_foreign(FILES)
            return results
        claim_report_files(folder.results_file)
        if results.earlier_tuning and experiment.retune:
            return self._without_earlier_tuning(results)
        if new := self._untuned(results):
            if results.earlier_tuning:
                raise ValueError(
                    f"The rows in {folder.path} were tuned by an earlier release's rule, so "
                    f"{new[0].name} cannot join them. Pass --retune to tune all of them again; "
                    "the present results are then kept in the subfolder earlier."
                )
            self._rows_named(list(results.tuning), results)
        return results

    def tuned(self, results: Results) -> Results:
        """A new row changes the floor and the shared trials, so all rows are selected again."""
        if not (new := self._untuned(results)):
            return results
        table = self.table
        rows = self._rows_named(list(results.tuning), results) + new
        (baseline,) = self._rows_named([BASELINE], results)
        shipped = shipped_searches(results.protocol, rows, baseline)
        tuning = next((search for search in shipped if len(search) == len(rows)), None)
        if tuning is None:
            runner = TrialRunner(table.trainer, results.protocol, self.pieces)
            tuning = Tuner(runner, baseline, [*shipped, results.tuning]).tune(rows)
        if self.workers.is_main:
            if outdated := _outdated(results, tuning):
                note(f"Beside the new rows, {', '.join(outdated)} must be trained again.")
                results = self.folder.set_aside(results, outdated)
            self.folder.write(replace(results, tuning=tuning))
        return self.read_together()

    def measure(self, results: Results) -> None:
        (baseline,) = self._rows_named([BASELINE], results)
        table, workers = replace(self.table, baseline=baseline), self.workers
        runner = RowRunner(table, self.folder, self.pieces, results.tuning)
        jobs = self._unfinished(results)
        if workers.is_main:
            results = self._with_checkpoints(results, runner)

        def keep_finished() -> None:
            if workers.is_main:
                runs = results.runs + list(filter(None, map(runner.finished, jobs)))
                if results.pending:  # Those rows go back to their places.
                    places = {name: place for place, name in enumerate(results.row_options)}
                    runs.sort(key=lambda run: (run.seed, places.get(run.row, len(places))))
                self.folder.write(replace(results, runs=runs))

        for seed in workers.share(sorted({job.seed for job in jobs if job.is_fine_tuned})):
            runner.trained(Job(baseline, seed))
        workers.barrier()
        for job in workers.share(track(jobs, "Rows")):
            runner.run(job)
            keep_finished()
        workers.barrier()
        keep_finished()
        if workers.is_main:
            self.folder.write(replace(self.folder.read(), pending={}))
            for job in jobs:
                runner.forget(job)

    def _requested(self) -> list[Job]:
        seeds = self.table.experiment.seeds
        trained = [Job(defense, seed) for seed in seeds for defense in self.table.defenses]
        return trained + [Job(file, seeds[0]) for file in self.table.checkpoints]

    def _unfinished(self, results: Results) -> list[Job]:
        rows = self._rows_named(list(results.pending), results)
        pending = [Job(row, seed) for row in rows for seed in results.pending[row.name]]
        jobs = {(job.name, job.seed): job for job in (*pending, *self._requested())}
        finished = {(run.row, run.seed) for run in results.runs}
        if reused := len(jobs.keys() & finished):
            note(f"Reusing {reused} finished runs in {self.folder.path}.")
        return [job for key, job in jobs.items() if key not in finished]

    def _untuned(self, results: Results) -> list[Defense]:
        """The rows that have yet to be tuned. More seeds of a row are trained like its first."""
        if results.protocol.settings.tuning == "never":
            return []
        rows = [*self._rows_named(list(results.pending), results), *self.table.trained_rows()]
        settled = {*results.tuning, *(run.row for run in results.runs)}
        if all(row.name in settled for row in rows if row.fine_tuned) and not results.pending:
            rows = self.table.defenses  # Their baseline is as it was.
        unique = {row.name: row for row in rows}.values()
        return [row for row in unique if row.name not in settled and needs_tuning(row)]

    def _rows_named(self, names: list[str], results: Results) -> list[Defense]:
        """This run's rows, or else the folder's. A name in a file never imports a user's code."""
        own, rows = {row.name: row for row in self.table.trained_rows()}, []
        for name in names:
            if name not in own and Defense.names_user_code(name):
                raise ValueError(
                    f"{self.folder.path} has the row {name}, which is tuned together with the "
                    "others. Name it in --defenses too."
                )
            options = results.row_options.get(name, {})
            rows.append(own.get(name) or Defense.parse(name).configured(options))
        self._check_unchanged(list(rows), results)
        return rows

    def _check_unchanged(self, rows: list[Defense | GivenFile], results: Results) -> None:
        sources: dict[str, str | None] = {
            name: one.source for name, one in results.tuning.items() if one.source
        }
        sources |= {run.row: run.source for run in results.runs}
        for row in rows:
            is_same = is_unchanged(sources.setdefault(row.name, row.source), row.source)
            if not is_same or (isinstance(row, Defense) and not same_loss(row, results)):
                raise ValueError(
                    f"{self.folder.path} would have two different rows named {row.name}: its code "
                    "or file has changed, or two files share the name. Rename it, change --out or "
                    "pass --overwrite."
                )

    def _without_earlier_tuning(self, results: Results) -> Results:
        trained = (run.row for run in results.runs if run.epochs is not None)
        names = list(dict.fromkeys([*results.tuning, *trained]))
        self._rows_named(names, results)
        return replace(self.folder.set_aside(results, names), tuning={}, earlier_tuning=None)

    def _with_checkpoints(self, results: Results, runner: RowRunner) -> Results:
        rows = {job.name: job.row for job in self._requested()}
        runs = [
            runner.with_checkpoint(Job(rows[run.row], run.seed), run)
            if run.row in rows and run.checkpoint is None
            else run
            for run in results.runs
        ]
        return replace(results, runs=runs)


def _outdated(results: Results, tuning: dict[str, Tuning]) -> list[str]:
    """The rows whose runs were trained with other hyperparameters than those now selected."""
    before = results.tuning
    moved = {
        name for name in before if before[name].hyperparameters != tuning[name].hyperparameters
    }
    rows = dict.fromkeys(run.row for run in results.runs)
    return [row for row in rows if row in moved or (BASELINE in moved and row.endswith(FINE_TUNED))]
