"""A table from start to end: tune, train, attack, report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..defenses import BASELINE
from ..experiment import Experiment
from ..rendering import note
from ..storage import OutputFolder, output_folder
from ..workers import Workers, chosen_kernels
from ._finding import default_folder
from ._folder import TableFolder
from ._plan import TablePlan
from ._records import Results
from ._results_file import RESULTS_RECORD
from ._reuse import Reuse
from ._runs import Job, RunStages
from .report import table_records, terminal_table
from .tuning import Tuner, as_tuned


@dataclass(frozen=True)
class TableReport:
    """A finished table. Printed, it is what `gccs table` prints.

    Attributes:
        folder: Where `results.json`, the report and the checkpoints are.
    """

    folder: Path
    _results: Results = field(repr=False)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each row and budget, the columns of `table.csv`. Accuracies are fractions."""
        return table_records(self._results)

    def __str__(self) -> str:
        return terminal_table(self._results, self.folder)


def run_table(experiment: Experiment, command: str, workers: Workers) -> TableReport:
    """Each stage takes from the folder what still holds. `command` is only recorded."""
    with chosen_kernels(experiment.deterministic), _opened(experiment, workers) as (plan, output):
        plan.check()
        reuse = Reuse(plan, plan.empty_results(command), output)
        folder = TableFolder(output, experiment.checkpoint)
        if workers.is_main:
            folder.claim(reuse.jobs(reuse.tuning), reuse.results)
            reuse.announce()

        tuning = reuse.tuning
        if rows := reuse.rows_to_tune():
            baseline = reuse.rows.get(BASELINE, plan.baseline)
            may_be_shipped = not experiment.retune or bool(reuse.stored.earlier_tuning)
            tuner = Tuner(plan.trainer, reuse.results.protocol, baseline, output.work, plan.forks)
            tuning = tuner.tune(rows, reuse.tuning, may_be_shipped)
        results, jobs = replace(reuse.results, tuning=tuning), reuse.jobs(tuning)
        replaces = reuse.replaces_results(jobs)
        if workers.is_main:
            reuse.announce_selection(jobs)
        if experiment.tune_only:
            results = replace(results, pending=_seeds_left(jobs))
            jobs = [job for job in jobs if job.is_finished]

        baseline = as_tuned(reuse.rows.get(BASELINE, plan.baseline), tuning)
        stages = RunStages(plan, output, baseline, jobs)
        # A new table grows run by run. Any other is replaced only when the new one is whole.
        grows = workers.is_main and folder.is_unreported and not (replaces or reuse.stored.pending)
        if grows:
            folder.add_finished(results, stages)
        stages.train()
        for _ in stages.attack():
            if grows:
                folder.add_finished(results, stages)

        results = replace(results, runs=list(filter(None, map(stages.finished, jobs))))
        workers.barrier()  # The others have read the checkpoints that may now be replaced.
        if workers.is_main:
            folder.publish(results, stages, keeps_earlier=replaces)
        return TableReport(output.path, results)


@contextmanager
def _opened(experiment: Experiment, workers: Workers) -> Iterator[tuple[TablePlan, OutputFolder]]:
    """A folder that is named is taken before the data is read, which can take long."""
    plan = cache(partial(TablePlan.of, experiment))
    path = experiment.out or default_folder(plan())
    with output_folder(path, "table", [RESULTS_RECORD], experiment.overwrite, workers) as output:
        if plan().defenses and workers.is_main:
            note(plan().trainer.describe())
        yield plan(), output


def _seeds_left(jobs: list[Job]) -> dict[str, list[int]]:
    seeds: dict[str, list[int]] = {}
    for job in jobs:
        if not job.is_finished:
            seeds.setdefault(job.name, []).append(job.seed)
    return seeds
