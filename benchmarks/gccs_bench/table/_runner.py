"""The whole table: check, tune, train, attack, and keep results.json up to date."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from ..defenses import BASELINE, Defense
from ..progress import note, track
from ..report import write_report
from ..results import DataRecord, Protocol, Results, TuningPlan
from ..training import Trainer
from ..user_code import source_digest
from ..workers import Workers
from ._evaluation import AttackPlan
from ._folder import Folder, digest
from ._given import GivenFile, GivenModel
from ._knobs import needs_tuning
from ._rows import Job, RowRunner
from ._tuning import Tuner, stored_tuning


@dataclass(frozen=True)
class Table:
    trainer: Trainer
    plan: AttackPlan
    defenses: list[Defense]
    baseline: Defense  # What fine-tuned rows start from.
    checkpoints: list[GivenFile]
    seeds: list[int]
    tuning: TuningPlan
    preset: str | None
    gain_over: str = BASELINE
    tune_only: bool = False
    stages_given: bool = True

    def protocol(self) -> Protocol:
        data, setup = self.trainer.data, self.trainer.setup
        images, held = len(self.trainer.splits()[0]), data.validation and len(data.validation)
        return Protocol(
            dataset=data.name,
            preset=self.preset,
            data=DataRecord(data.fingerprint, data.shape, data.class_names, images, held or None),
            training=setup,
            model_source=source_digest(setup.model) if ":" in setup.model else None,
            tuning=self.tuning,
            attacks=self.plan.record(data),
        )

    def trained_rows(self) -> list[Defense]:
        needs_baseline = any(row.fine_tuned for row in self.defenses)
        return list(dict.fromkeys([self.baseline] * needs_baseline + self.defenses))

    def before_measuring(self, command: str) -> Results:
        """It also refuses whatever would fail later, so that no training is wasted."""
        trainer, protocol = self.trainer, self.protocol()
        models: list[nn.Module] = [trainer.untrained(row, 0) for row in self.defenses[:1]]
        for row in self.defenses:
            trainer.loss(row, trainer.data.train)
        for given in (GivenModel(file, trainer) for file in self.checkpoints):
            models = models or [given.model]
            for text in given.notes:
                note(f"{given.file.name}: {text}")
        self.plan.rehearse(models[0], trainer.data)
        return Results(
            protocol,
            commands=[command],
            columns=self.plan.columns(trainer.data),
            tuning={},
            runs=[],
            row_options={row.name: dict(row.options) for row in self.trained_rows()},
            labels=self.plan.test_split(trainer.data).labels.tolist(),
            data_warnings=list(trainer.data.warnings),
            gain_over=self.gain_over,
        )

    def jobs(self) -> list[Job]:
        trained = [Job(defense, seed) for seed in self.seeds for defense in self.defenses]
        return trained + [Job(path, self.seeds[0]) for path in self.checkpoints]


def run_table(
    table: Table, out: Path | None, command: str, overwrite: bool, workers: Workers
) -> Folder:
    table = table if overwrite and out else _as_stored(table, out)
    fresh = table.before_measuring(command)
    folder = _folder(fresh.protocol, out, workers)
    for path in (file.path for file in table.checkpoints if overwrite):
        if path.resolve().parent == folder.checkpoints.resolve():
            raise ValueError(f"--overwrite would delete {path}. Copy it elsewhere first.")

    workers.barrier()  # Everyone has read what the main process is about to rewrite.
    with ExitStack() as stack:
        if workers.is_main:
            stack.enter_context(folder.claimed(fresh, overwrite))
        results = folder.read_together()
        workers.visible(folder.work)
        jobs = _unfinished(table.jobs(), results, folder)
        _tune(table, jobs, results, folder, workers)
        jobs = [] if table.tune_only else jobs
        runner = RowRunner(
            table.trainer, table.plan, table.baseline, folder, results.tuning, results.old_rows
        )
        if workers.is_main:
            results = _with_checkpoints(results, table.jobs(), runner)
        _measure(runner, jobs, results, workers)
        if workers.is_main:
            write_report(folder.read(), folder.path)
    return folder


def _folder(protocol: Protocol, out: Path | None, workers: Workers) -> Folder:
    name = f"{Path(protocol.dataset).stem}-{digest(protocol.identity())[:6]}"
    return Folder(out or Path("runs") / name, protocol, workers)


def _as_stored(table: Table, out: Path | None) -> Table:
    """A folder keeps the defaults that it began with: its stages, and the order of its classes."""
    data, candidates = table.trainer.data, [table]
    if data.on_disk and sorted(data.class_names) != list(data.class_names) and not data.validation:
        candidates.append(replace(table, trainer=replace(table.trainer, data=data.in_text_order())))
    if not table.stages_given:
        plan = replace(table.tuning, stages=TuningPlan.stages)
        candidates += [replace(one, tuning=plan) for one in candidates]
    for candidate in candidates:
        folder = _folder(candidate.protocol(), out, Workers())
        with suppress(FileNotFoundError, ValueError):
            stored, ours = folder.read().protocol, folder.protocol
            if (stored.data, stored.tuning.stages) == (ours.data, ours.tuning.stages):
                return candidate
    return table


def _with_checkpoints(results: Results, jobs: list[Job], runner: RowRunner) -> Results:
    rows = {job.name: job.row for job in jobs}
    runs = [
        runner.with_checkpoint(Job(rows[run.row], run.seed), run)
        if run.row in rows and run.checkpoint is None
        else run
        for run in results.runs
    ]
    return replace(results, runs=runs)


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
    known = results.tuning
    wanted = {job.name for job in jobs} | ({BASELINE} if any(map(_fine_tuned, jobs)) else set())
    wanted -= known.keys() | results.old_rows
    rows = [row for row in table.trained_rows() if row.name in wanted and needs_tuning(row)]
    stored = stored_tuning(folder.protocol) if table.tuning.mode == "stored" else {}
    for fine_tuned in (False, True):
        if fine_tuned and known.get(BASELINE) != stored.get(BASELINE):
            stored = {}  # Those trials started from another model.
        group = [row for row in rows if row.fine_tuned == fine_tuned]
        known |= {r.name: stored[r.name] for r in group if r.name in stored and not r.options}
        if group := [row for row in group if row.name not in known]:
            known |= Tuner(table.trainer, table.baseline, folder).tune(group, known)
        if workers.is_main:
            folder.write(results)


def _measure(runner: RowRunner, jobs: list[Job], results: Results, workers: Workers) -> None:
    def keep_finished() -> None:
        if workers.is_main:
            runs = results.runs + [runner.run(job) for job in jobs if runner.has_run(job)]
            runner.folder.write(replace(results, runs=runs))

    for seed in workers.share(sorted({job.seed for job in jobs if _fine_tuned(job)})):
        runner.trained(Job(runner.baseline, seed))
    workers.barrier()
    for job in workers.share(track(jobs, "Rows")):
        runner.run(job)
        keep_finished()
    workers.barrier()
    keep_finished()
