"""The runs of a table: each row at each seed is trained, and then attacked from its checkpoint."""

import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from gccs_plugin import GCCSClassifier, Simplex, __version__

from ..data.dataset import Split
from ..defenses.defense import BASELINE, FINE_TUNED, Defense, RowNetwork
from ..devices import device_name
from ..models.files import ModelOptions
from ..options.user_code import file_digest
from ..rendering.progress import note, tick
from ..storage.output import Content, OutputFolder
from ..storage.work import Work, as_bytes, as_tensor, installed_version
from ..training.history import EpochRecord, history_files, history_names, parsed_history
from ..workers import Task
from .evaluation import Evaluation
from .plan import GivenRow, TablePlan
from .records import CLEAN, WORST_CASE, Outcomes, Results, Run, checkpoint_name

_PACKAGES = ("torch", "torchvision", "timm", "adversarial-robustness-toolbox")


@dataclass(frozen=True)
class Job:
    """One row at one seed, with whatever the folder has of it."""

    name: str
    seed: int
    row: Defense | GivenRow | None  # It is None if only the checkpoint is at hand.
    stored: Run | None = None  # The folder's run, if its model is still valid.
    is_finished: bool = False  # Whether its figures under attack are still valid too.

    @property
    def file_names(self) -> list[str]:
        """The paths of its files within the table's folder. The first is its checkpoint."""
        if isinstance(self.row, GivenRow):
            return [self.row.checkpoint_name]
        checkpoint = checkpoint_name(f"{self.name}-seed{self.seed}")
        return [checkpoint, *history_names(checkpoint)]


def seeds_by_row(jobs: Sequence[Job], *, finished: bool) -> dict[str, list[int]]:
    """Return each row's seeds at which the folder has its figures, or at which it lacks them."""
    seeds: dict[str, list[int]] = {}
    for job in jobs:
        if job.is_finished == finished:
            seeds.setdefault(job.name, []).append(job.seed)
    return seeds


def is_intact(output: OutputFolder, name: str) -> bool:
    """Tell whether the folder has this file as a table wrote it."""
    return (output.path / name).is_file() and not output.is_foreign(name)


@dataclass(frozen=True)
class RunStages:
    """Trains and attacks the runs that the folder lacks. Each result goes to the work store."""

    plan: TablePlan
    output: OutputFolder
    baseline: Defense  # It has its tuned hyperparameters.
    jobs: Sequence[Job]
    results: Results  # The table so far, which has no runs.

    def train(self) -> None:
        """Train the missing models in two rounds, as fine-tuning starts from the baseline."""
        new = [job for job in self.jobs if job.stored is None and isinstance(job.row, Defense)]
        fine_tuned = [job for job in new if job.name.endswith(FINE_TUNED)]
        starts = {
            start.seed: start for job in fine_tuned if (start := self._start_of(job)).stored is None
        }
        others = [job for job in new if job not in (*fine_tuned, *starts.values())]
        processes = max(self.plan.forks(len(self.jobs)), self.output.work.workers.size)
        idle = max(0, processes - len(starts)) if starts else 0
        for jobs in ([*starts.values(), *others[:idle]], [*others[idle:], *fine_tuned]):
            for _ in self._run_each([partial(self._train, job) for job in jobs], "Training"):
                pass

    def attack(self) -> Iterator[None]:
        """Attack the models that lack figures, and yield whenever one is finished."""
        tasks = [partial(self._attack, job) for job in self.jobs if not job.is_finished]
        return self._run_each(tasks, "Attacking")

    def so_far(self) -> Results:
        """Return the table up to its first unfinished run, so timing never changes the order."""
        runs = []
        for job in self.jobs:
            run = job.stored if job.is_finished else self._attack_work(job).record(Run)
            if run is None:
                break
            # No key includes the title, so it may have changed.
            if job.row and (job.row.own_title or not self.plan.experiment.reaudit):
                run = replace(run, title=job.row.title)
            runs.append(run)
        return replace(self.results, runs=runs)

    def new_files(self, job: Job) -> dict[str, Content]:
        """Return a job's new files. Each is read only when it is written, to save memory."""
        if job.stored is not None:
            return {}
        if isinstance(job.row, GivenRow):
            return dict(job.row.files())

        def write(name: str, path: Path) -> None:
            path.write_bytes(self._trained(job)[1][name])

        return {name: partial(write, name) for name in job.file_names}

    def _run_each(self, tasks: Sequence[Task], description: str) -> Iterator[None]:
        forks = self.plan.forks(len(self.jobs))
        return self.output.work.workers.run_each(tasks, description, forks)

    def _start_of(self, job: Job) -> Job:
        """Return the baseline's job at this seed: the folder's, if its files are intact."""
        for other in self.jobs:
            is_stored = other.stored and (other.name, other.seed) == (BASELINE, job.seed)
            if is_stored and all(is_intact(self.output, name) for name in other.file_names[:2]):
                return other
        return Job(BASELINE, job.seed, self.baseline)

    def _training_work(self, job: Job) -> Work:
        assert isinstance(job.row, Defense)
        start = self.baseline.identity if job.row.fine_tuned else None
        key = self.plan.protocol.training_key(), job.name, job.row.identity, job.seed, start
        return self.output.work.under("training", key)

    def _train(self, job: Job) -> None:
        trainer, defense, work = self.plan.trainer, job.row, self._training_work(job)
        assert isinstance(defense, Defense)
        if work.record(Run) is not None:
            return
        start, epochs_before, history = None, 0, list[EpochRecord]()
        if defense.fine_tuned:
            earlier = self._start_of(job)
            (run, files), (checkpoint, table, _) = self._trained(earlier), earlier.file_names
            start, _ = trainer.restored(files[checkpoint], job.seed, self.baseline.network)
            epochs_before = int(run.epochs or 0)
            history += parsed_history(files[table])
        model, outcome = trainer.fit(defense, job.seed, start=start, work=work.under("epochs"))
        schedule, checkpoint = trainer.schedule(defense), job.file_names[0]
        run = Run(
            job.name,
            job.seed,
            defense.source,
            defense.title,
            trainer.settings_text(defense),
            epochs=epochs_before + schedule.epochs,
            chosen_epoch=epochs_before + outcome.epoch,
            diverged=outcome.diverged,
            weight_decay=schedule.weight_decay,
            learning_rate=schedule.learning_rate,
            checkpoint=checkpoint,
        )
        files = history_files(checkpoint, [*history, *outcome.history])
        files[checkpoint] = trainer.checkpoint(model, defense, job.seed)
        work.write({name: as_tensor(content) for name, content in files.items()}, run)
        work.under("epochs").discard()

    def _trained(self, job: Job) -> tuple[Run, dict[str, bytes]]:
        """Return a trained row's record and files, from the folder or from the work store."""
        if job.stored is not None:
            paths = {name: self.output.path / name for name in job.file_names}
            files = {name: path.read_bytes() for name, path in paths.items() if path.is_file()}
            return job.stored, files
        work = self._training_work(job)
        run, tensors = work.record(Run), work.tensors()
        if run is None or tensors is None:
            raise ValueError(f"The trained model of {job.name} has gone from {work.folder}.")
        return run, {name: as_bytes(tensor) for name, tensor in tensors.items()}

    def _attack_work(self, job: Job) -> Work:
        model: object
        if job.stored and (name := job.stored.stored_checkpoint):
            model = [job.stored, file_digest(self.output.path / name)]
        elif isinstance(job.row, GivenRow):
            model = replace(job.row, own_title=None).run(job.seed)
        else:
            model = self._training_work(job).key
        key = self.plan.protocol.training_key(), self.plan.protocol.attack_key()
        return self.output.work.under("attack", key, model)

    def _attack(self, job: Job) -> None:
        work = self._attack_work(job)
        if work.record(Run) is not None:
            return
        run, model, test, simplex = self._opened(job)
        evaluation = Evaluation(model, test, self.plan, job.seed, work)
        with model.register_forward_pre_hook(tick):
            run = evaluation.completed(run, simplex)
        if job.stored is not None:
            run = _with_earlier_breaks(run, job.stored)
        work.write(record=replace(run, environment=self._environment()))
        evaluation.discard_examples()
        note(f"{job.name}, seed {job.seed}: {run.collapsed or _scores(run)}")

    def _opened(self, job: Job) -> tuple[Run, nn.Module, Split, Simplex | None]:
        """Return a job's record, its model, its test images and its GCCS simplex, if any."""
        trainer, test, row = self.plan.trainer, self.plan.test_split, job.row
        if job.stored and job.stored.is_given and row is None:
            checkpoint = self.output.path / str(job.stored.stored_checkpoint)
            row = GivenRow.of(str(checkpoint), ModelOptions(trainer.setup.model), trainer)
        if isinstance(row, GivenRow):
            simplex = row.model.simplex if isinstance(row.model, GCCSClassifier) else None
            return job.stored or row.run(job.seed), row.model, row.prepared(test), simplex
        run, files = self._trained(job)
        network = row.network if row else RowNetwork()
        model, is_gccs = trainer.restored(files[job.file_names[0]], job.seed, network)
        return run, model, test, model.simplex if is_gccs else None

    def _environment(self) -> str:
        hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
        if (device := self.plan.trainer.device).type != "cpu":
            hardware = device_name(device)
        optional = (name for attack in self.plan.attacks for name in attack.packages())
        packages = (
            f"{name} {installed_version(name)}" for name in dict.fromkeys((*_PACKAGES, *optional))
        )
        return "; ".join([hardware, f"gccs-plugin {__version__}", *packages])


def _with_earlier_breaks(now: Run, before: Run) -> Run:
    """Count an image as misclassified if an earlier audit of this model found it to be."""

    def lowest(outcomes: dict[str, Outcomes], earlier: dict[str, Outcomes]) -> dict[str, Outcomes]:
        new, old = outcomes.get(WORST_CASE), earlier.get(WORST_CASE)
        if new is None or old is None or new.images != old.images:
            return outcomes
        return outcomes | {WORST_CASE: Outcomes.of(new.as_mask() & old.as_mask())}

    by_eps = {attacked.eps: attacked.outcomes for attacked in before.at_other_eps}
    others = [
        replace(attacked, outcomes=lowest(attacked.outcomes, by_eps.get(attacked.eps, {})))
        for attacked in now.at_other_eps
    ]
    return replace(now, outcomes=lowest(now.outcomes, before.outcomes), at_other_eps=others)


def _scores(run: Run) -> str:
    clean, robust = (run.outcomes[column].accuracy for column in (CLEAN, WORST_CASE))
    return f"clean {clean:.1%}, robust {robust:.1%}"
