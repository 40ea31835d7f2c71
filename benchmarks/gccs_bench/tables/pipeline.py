"""A table from start to end: tune, train, attack, report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from gccs_adapters.memory import batch_limit

from ..data.image_record import write_sketches
from ..devices import chosen_kernels
from ..options.commands import Experiment
from ..options.parsing import read_options, show_options
from ..options.user_code import reload_edited_modules
from ..rendering.progress import note
from ..storage.output import output_folder
from ..storage.records import public_argument
from ..workers import Workers, joined_workers
from .folder import TableFolder, default_folder
from .plan import TablePlan
from .records import Results, Tuning
from .report.columns import table_records
from .report.files import terminal_table
from .results_file import RESULTS_RECORD
from .reuse import Reuse, reuse_text
from .runs import RunStages, seeds_by_row
from .tuning import TrialRunner, Tuner, as_tuned


@dataclass(frozen=True)
class TableReport:
    """A finished table. Printing it shows what `gccs table` prints.

    Attributes:
        folder: Where `results.json`, the report and the checkpoints are.
        reused: The seeds of each defense whose figures came from the folder, and not from this
            call.
    """

    folder: Path
    reused: dict[str, list[int]]
    _results: Results = field(repr=False)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each row and budget, the columns of `table.csv`. Accuracies are fractions."""
        return table_records(self._results)

    def __str__(self) -> str:
        return terminal_table(self._results, self.folder, remarks=reuse_text(self.reused))


def run_table(experiment: Experiment, command: str, workers: Workers) -> TableReport:
    """Make a table, and reuse the valid results in its folder. `command` is only recorded."""
    with _opened(experiment, command, workers) as (reuse, folder):
        tuning = _tune(reuse)
        stages = _train(reuse, folder, tuning)
        results = _attack(folder, stages)
        return _report(folder, stages, results)


@contextmanager
def _opened(
    experiment: Experiment, command: str, workers: Workers
) -> Iterator[tuple[Reuse, TableFolder]]:
    """Lock the output folder, and raise if the table would fail later or delete a user's file."""
    # Reading the data can take long, so the plan is made only after an --out folder is locked.
    planned = cache(partial(TablePlan.of, experiment, workers))
    with (
        chosen_kernels(repeat_exactly=experiment.deterministic),
        batch_limit(experiment.batch_limit),
    ):
        path, records = experiment.out or default_folder(planned()), [RESULTS_RECORD]
        with (
            output_folder(
                path, "table", records, overwrite=experiment.overwrite, workers=workers
            ) as output,
            (plan := planned()).code,
        ):
            if plan.defenses and workers.is_main:
                note(plan.trainer.describe())
            plan.check()
            reuse = Reuse(plan, plan.empty_results(command), output)
            folder = TableFolder(output, experiment.checkpoint)
            if workers.is_main:
                folder.claim(reuse.jobs(reuse.tuning), reuse.results)
                reuse.announce()
            yield reuse, folder


def _tune(reuse: Reuse) -> dict[str, Tuning]:
    """Select each defense's hyperparameters on validation images."""
    if not (rows := reuse.rows_to_tune()):
        return reuse.tuning
    plan = reuse.plan
    runner = TrialRunner(plan.trainer, reuse.results.protocol, reuse.output.work)
    tuner = Tuner(runner, reuse.baseline, plan.forks)
    may_be_shipped = not plan.experiment.retune or bool(reuse.stored.earlier_tuning)
    return tuner.tune(rows, reuse.tuning, may_be_shipped=may_be_shipped)


def _train(reuse: Reuse, folder: TableFolder, tuning: dict[str, Tuning]) -> RunStages:
    """Train each defense at each seed, unless the folder has that model."""
    results, jobs = replace(reuse.results, tuning=tuning), reuse.jobs(tuning)
    folder.begin(replaces=reuse.replaces_results(jobs), has_pending=bool(reuse.stored.pending))
    if reuse.output.work.workers.is_main:
        reuse.announce_jobs(jobs)
    if reuse.plan.experiment.tune_only:
        results = replace(results, pending=seeds_by_row(jobs, finished=False))
        jobs = [job for job in jobs if job.is_finished]
    stages = RunStages(reuse.plan, reuse.output, as_tuned(reuse.baseline, tuning), jobs, results)
    folder.add_finished(stages)
    stages.train()
    return stages


def _attack(folder: TableFolder, stages: RunStages) -> Results:
    """Attack each model, unless the folder has its figures."""
    for _ in stages.attack():
        folder.add_finished(stages)
    return stages.so_far()


def _report(folder: TableFolder, stages: RunStages, results: Results) -> TableReport:
    """Write the results, the checkpoints and the report."""
    workers = folder.output.work.workers
    workers.barrier()  # The others have read the checkpoints that may now be replaced.
    if workers.is_main:
        folder.publish(results, stages)
        if not all(run.is_given for run in results.runs):
            data = stages.plan.trainer.data
            write_sketches(folder.output.path, data, data.train)
    return TableReport(folder.output.path, seeds_by_row(stages.jobs, finished=True), results)


def table(**arguments: Any) -> TableReport:
    """Tune, train and attack each defense, and write the report, as `gccs table` does.

    The arguments are named like the flags, with underscores: `attack_images=200`. A list may be a
    Python list, and `seeds=3` is a count. `options` holds what a config file's tables do, as in
    `options={"pgd-at": {"steps": 3}}`. Bad input raises `ValueError`.
    """
    written = (f"{name}={public_argument(value)!r}" for name, value in arguments.items())
    call = f"gccs_bench.table({', '.join(written)})"
    experiment = read_options(Experiment, arguments)
    reload_edited_modules()
    with joined_workers(experiment.timeout) as workers:
        return run_table(experiment, call, workers)


show_options(table, Experiment.model_fields)
