"""The whole table: check, tune, train, attack, and keep results.json up to date."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from ..defenses import BASELINE, Defense
from ..progress import note, track
from ..report import write_report
from ..results import DataRecord, Protocol, Results, TuningPlan
from ..training import Trainer
from ..user_code import source_digest
from ._evaluation import AttackPlan
from ._folder import Folder, digest
from ._rows import Job, RowRunner, load_row
from ._tuning import Tuner, stored_tuning
from ._workers import Workers


@dataclass(frozen=True)
class Table:
    trainer: Trainer
    plan: AttackPlan
    defenses: list[Defense]
    checkpoints: list[Path]
    seeds: list[int]
    tuning: TuningPlan
    preset: str | None

    def protocol(self) -> Protocol:
        data, setup = self.trainer.data, self.trainer.setup
        images = len(self.trainer.splits()[0])
        return Protocol(
            dataset=data.name,
            preset=self.preset,
            data=DataRecord(data.fingerprint, data.shape, data.class_names, images),
            training=setup,
            model_source=source_digest(setup.model) if ":" in setup.model else None,
            tuning=self.tuning,
            attacks=self.plan.record(data),
        )

    def jobs(self) -> list[Job]:
        trained = [Job(defense, seed) for seed in self.seeds for defense in self.defenses]
        return trained + [Job(path, self.seeds[0]) for path in self.checkpoints]


def run_table(
    table: Table, out: Path | None, command: str, overwrite: bool, workers: Workers
) -> Folder:
    protocol = table.protocol()
    if table.defenses:
        table.trainer.untrained(table.defenses[0], 0)
    for path in table.checkpoints:
        load_row(path, table.trainer)
    default = Path("runs") / f"{Path(protocol.dataset).stem}-{digest(protocol)[:6]}"
    folder = Folder(out or default, protocol)

    with ExitStack() as stack:
        if workers.is_main:
            stack.enter_context(
                folder.claimed(command, table.plan.columns(table.trainer.data), overwrite)
            )
        workers.barrier()
        if not folder.work.is_dir():
            raise ValueError(f"Every host must see the same folder; {folder.path} is not shared.")
        results = folder.read()
        jobs = _unfinished(table.jobs(), results, folder)
        workers.barrier()  # Everyone has read what the main process is about to rewrite.
        _tune(table, jobs, results, folder, workers)
        _measure(
            RowRunner(table.trainer, table.plan, folder, results.tuning), jobs, results, workers
        )
        if workers.is_main:
            write_report(folder.read(), folder.path)
    return folder


def _unfinished(jobs: list[Job], results: Results, folder: Folder) -> list[Job]:
    sources = {run.row: run.source for run in results.runs}
    for job in jobs:
        if sources.setdefault(job.name, job.source) != job.source:
            raise ValueError(
                f"{folder.path} would have two different rows named {job.name}: its file has "
                "changed, or two files share the name. Rename it, change --out or pass --overwrite."
            )
    finished = {(run.row, run.seed) for run in results.runs}
    left = [job for job in jobs if (job.name, job.seed) not in finished]
    if len(left) < len(jobs):
        note(f"Reusing {len(jobs) - len(left)} finished runs in {folder.path}.")
    return left


def _fine_tuned(job: Job) -> bool:
    return isinstance(job.row, Defense) and job.row.fine_tuned


def _tune(
    table: Table, jobs: list[Job], results: Results, folder: Folder, workers: Workers
) -> None:
    if table.tuning.mode == "never":
        return
    rows = [job.row for job in jobs if isinstance(job.row, Defense) and job.row.open_part]
    if any(map(_fine_tuned, jobs)):
        rows.insert(0, Defense.parse(BASELINE))
    known = results.tuning
    if table.tuning.mode == "stored":
        stored = stored_tuning(folder.protocol)
        known |= {row.name: stored[row.name] for row in rows if row.name in stored.keys() - known}
    for fine_tuned in (False, True):
        group = [row for row in rows if row.fine_tuned == fine_tuned and row.name not in known]
        if group:
            known |= Tuner(table.trainer, folder, workers).tune(list(dict.fromkeys(group)), known)
    if workers.is_main:
        folder.write(results)


def _measure(runner: RowRunner, jobs: list[Job], results: Results, workers: Workers) -> None:
    def keep_finished() -> None:
        if workers.is_main:
            runs = results.runs + [runner.run(job) for job in jobs if runner.has_run(job)]
            runner.folder.write(replace(results, runs=runs))

    for seed in workers.share(sorted({job.seed for job in jobs if _fine_tuned(job)})):
        runner.trained(Job(Defense.parse(BASELINE), seed))
    workers.barrier()
    for job in workers.share(track(jobs, "Rows")):
        runner.run(job)
        keep_finished()
    workers.barrier()
    keep_finished()
