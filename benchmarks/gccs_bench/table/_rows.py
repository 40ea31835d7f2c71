"""One row at one seed: train or load its model, then attack it."""

import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.torch_guards.devices import device_name

from ..checkpoints import save_trained
from ..defenses import Defense
from ..progress import note, tick
from ..results import PROTOCOL_VERSION, Run, Tuning
from ..training import Trainer
from ._evaluation import AttackPlan, Evaluation
from ._folder import Folder
from ._given import GivenFile, GivenModel
from ._knobs import picked
from ._weights import KeptModel, Training

_PACKAGES = ("gccs-plugin", "torch", "torchvision", "timm", "adversarial-robustness-toolbox")


@dataclass(frozen=True)
class Job:
    row: Defense | GivenFile
    seed: int

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def source(self) -> str | None:
        """For a user's file or function, a digest that changes when it does."""
        return self.row.source

    @property
    def key(self) -> list[object]:
        return [self.name, self.seed, self.source]


@dataclass(frozen=True)
class RowRunner:
    trainer: Trainer
    plan: AttackPlan
    baseline: Defense  # What fine-tuned rows start from.
    folder: Folder
    tuning: dict[str, Tuning]
    old_rows: set[str]

    def run(self, job: Job) -> Run:
        run = self.folder.once(["run", *self._key(job)], Run, lambda: self._measure(job))
        if isinstance(job.row, Defense):
            self._kept(job).discard()
        return run

    def has_run(self, job: Job) -> bool:
        return self.folder.has(["run", *self._key(job)])

    def trained(self, job: Job) -> tuple[GCCSClassifier, Training]:
        kept = self._kept(job)

        def fit(snapshot: Path) -> tuple[GCCSClassifier, Training]:
            start, earlier = None, Training()
            if kept.defense.fine_tuned:
                start, earlier = self.trained(Job(self.baseline, job.seed))
            model, outcome = self.trainer.fit(
                kept.defense, job.seed, start=start, snapshot=snapshot
            )
            epochs = earlier.epochs + self.trainer.schedule(kept.defense).epochs
            return model, Training(epochs, earlier.epochs + outcome.epoch, outcome.diverged)

        return kept.trained(fit)

    def with_checkpoint(self, job: Job, run: Run) -> Run:
        """Format 1 kept bare weights in work/. Those that are still there become checkpoints."""
        if isinstance(job.row, GivenFile):
            return replace(run, checkpoint=self._copy(GivenModel(job.row, self.trainer)))
        kept = replace(self._kept(job), key=job.key)
        return replace(run, checkpoint=self._save(job, kept.read())) if kept.file.exists() else run

    def _key(self, job: Job) -> list[object]:
        return [PROTOCOL_VERSION, *job.key]

    def _kept(self, job: Job) -> KeptModel:
        assert isinstance(job.row, Defense)
        # An old row goes on from what the old protocol trained.
        unchanged = job.name in self.old_rows and not job.row.revision
        key = job.key if unchanged else [*self._key(job), job.row.revision]
        return KeptModel(self.trainer, self.folder, picked(job.row, self.tuning), key)

    def _checkpoint_path(self, name: str) -> Path:
        with suppress(FileExistsError):
            self.folder.checkpoints.mkdir()
        folder = self.folder.workers.visible(self.folder.checkpoints)
        return folder / name.replace(":", "-")  # Windows allows no colon.

    def _save(self, job: Job, model: GCCSClassifier) -> str:
        path = self._checkpoint_path(f"{job.name}-seed{job.seed}.safetensors")
        save_trained(model, path, self.trainer, self._kept(job).defense, job.seed)
        return path.relative_to(self.folder.path).as_posix()

    def _copy(self, given: GivenModel) -> str:
        path = self._checkpoint_path(
            f"given-{given.file.name.removesuffix('.safetensors')}.safetensors"
        )
        given.save(path)
        return path.relative_to(self.folder.path).as_posix()

    def _measure(self, job: Job) -> Run:
        model: nn.Module
        if isinstance(job.row, GivenFile):
            given = GivenModel(job.row, self.trainer)
            model, is_gccs, caveat = given.model, True, " ".join(given.warnings).rstrip(".") or None
            run = Run(
                job.name,
                job.seed,
                job.source,
                job.row.path.stem,
                checkpoint=self._copy(given),
                caveat=caveat,
            )
        else:
            (model, training), defense = self.trained(job), self._kept(job).defense
            schedule, is_gccs = self.trainer.schedule(defense), defense.is_gccs
            run = Run(
                job.name,
                job.seed,
                job.source,
                job.row.title,
                self.trainer.settings_text(defense),
                **vars(training),
                weight_decay=schedule.weight_decay,
                learning_rate=schedule.learning_rate,
                checkpoint=self._save(job, model),
                protocol_version=1 if job.name in self.old_rows else PROTOCOL_VERSION,
            )

        data, key = self.trainer.data, self._key(job)
        evaluation = Evaluation(model, data, self.plan, job.seed, self.folder, key)
        simplex = model.simplex if is_gccs and isinstance(model, GCCSClassifier) else None
        with model.register_forward_pre_hook(tick):
            run = evaluation.completed(run, simplex)
        evaluation.discard_examples()
        scores = (
            f"{name.replace('_', ' ')} {outcomes.accuracy:.1%}"
            for name, outcomes in run.outcomes.items()
        )
        note(f"{job.name}, seed {job.seed}: {run.collapsed or ', '.join(scores)}")
        return replace(run, environment=_environment(self.trainer.device, self.plan))


def _environment(device: torch.device, plan: AttackPlan) -> str:
    hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    if device.type != "cpu":
        hardware = device_name(device)
    optional = (name for attack in plan.attacks for name in attack.packages())
    packages = dict.fromkeys((*_PACKAGES, *optional))
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in packages)])
