"""The whole table: check, tune, train, attack, and keep results.json up to date."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from .._defenses import BASELINE, Defense
from .._progress import note, track
from .._report import write_report
from .._results import Json, write_results
from .._trainer import Trainer
from ._evaluation import AttackPlan
from ._folder import Folder, digest
from ._rows import Job, Worker, load_row, source_digest
from ._team import Team
from ._tuning import TRAINING_IMAGES, VALIDATION_IMAGES, Tuner, stored_tuning


@dataclass(frozen=True)
class Table:
    trainer: Trainer
    plan: AttackPlan
    defenses: list[Defense]
    checkpoints: list[Path]
    seeds: list[int]
    tuning: str  # "stored", "always" or "never"
    preset: str | None

    def protocol(self) -> Json:
        """All that a figure depends on, apart from its row and seed."""
        data, setup = self.trainer.data, self.trainer.setup
        return {
            "dataset": data.name,
            "preset": self.preset,
            "data": {
                "fingerprint": data.fingerprint,
                "shape": data.shape,
                "class_names": data.class_names,
                "train_images": len(self.trainer.splits()[0]),
            },
            "training": asdict(setup),
            "model_source": source_digest(setup.model) if ":" in setup.model else None,
            "tuning": {
                "mode": self.tuning,
                "train_images": TRAINING_IMAGES,
                "validation_images": VALIDATION_IMAGES,
            },
            "attacks": self.plan.describe(data),
        }

    def jobs(self) -> list[Job]:
        trained = [Job(defense, seed) for seed in self.seeds for defense in self.defenses]
        return trained + [Job(path, self.seeds[0]) for path in self.checkpoints]


def run_table(table: Table, out: Path | None, command: str, overwrite: bool, team: Team) -> Folder:
    protocol = table.protocol()
    if table.defenses:
        table.trainer.untrained(table.defenses[0], 0)
    for path in table.checkpoints:
        load_row(path, table.trainer)
    default = Path("runs") / f"{Path(protocol['dataset']).stem}-{digest(protocol)[:6]}"
    folder = Folder(out or default, protocol)

    with ExitStack() as stack:
        if team.leads:
            stack.enter_context(folder.claimed(command, overwrite))
        team.wait()
        if not folder.work.is_dir():
            raise ValueError(f"Every host must see the same folder; {folder.path} is not shared.")
        results = folder.read()
        jobs = _unfinished(table.jobs(), results, folder)
        team.wait()  # Everyone has read what the leader is about to rewrite.
        _tune(table, jobs, results, folder, team)
        _measure(Worker(table.trainer, table.plan, folder, results["tuning"]), jobs, results, team)
        if team.leads:
            write_report(folder.read(), folder.path)
    return folder


def _unfinished(jobs: list[Job], results: Json, folder: Folder) -> list[Job]:
    sources = {run["row"]: run["source"] for run in results["runs"]}
    for job in jobs:
        if sources.setdefault(job.name, job.source) != job.source:
            raise ValueError(
                f"{folder.path} would have two different rows named {job.name}: its file has "
                "changed, or two files share the name. Rename it, change --out or pass --overwrite."
            )
    finished = {(run["row"], run["seed"]) for run in results["runs"]}
    left = [job for job in jobs if (job.name, job.seed) not in finished]
    if len(left) < len(jobs):
        note(f"Reusing {len(jobs) - len(left)} finished runs in {folder.path}.")
    return left


def _fine_tuned(job: Job) -> bool:
    return isinstance(job.row, Defense) and job.row.fine_tuned


def _tune(table: Table, jobs: list[Job], results: Json, folder: Folder, team: Team) -> None:
    if table.tuning == "never":
        return
    rows = [job.row for job in jobs if isinstance(job.row, Defense) and job.row.open_part]
    if any(map(_fine_tuned, jobs)):
        rows.insert(0, Defense.parse(BASELINE))
    known = results["tuning"]
    if table.tuning == "stored":
        stored = stored_tuning(folder.protocol)
        known |= {row.name: stored[row.name] for row in rows if row.name in stored.keys() - known}
    for fine_tuned in (False, True):
        group = [row for row in rows if row.fine_tuned == fine_tuned and row.name not in known]
        if group:
            known |= Tuner(table.trainer, folder, team).tune(list(dict.fromkeys(group)), known)
    if team.leads:
        write_results(folder.results_file, results)


def _measure(worker: Worker, jobs: list[Job], results: Json, team: Team) -> None:
    def keep_finished() -> None:
        if team.leads:
            runs = results["runs"] + [worker.run(job) for job in jobs if worker.has_run(job)]
            write_results(worker.folder.results_file, results | {"runs": runs})

    for seed in team.share(sorted({job.seed for job in jobs if _fine_tuned(job)})):
        worker.trained(Job(Defense.parse(BASELINE), seed))
    team.wait()
    for job in team.share(track(jobs, "Rows")):
        worker.run(job)
        keep_finished()
    team.wait()
    keep_finished()
