"""One row at one seed: train or load its model, then attack it."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.torch_guards.devices import device_name

from ..checkpoints import save_trained
from ..defenses import Defense
from ..progress import note, tick
from ..results import CLEAN, PROTOCOL_VERSION, WORST_CASE, Run, Tuning, bare_weights
from ._evaluation import AttackPlan, Evaluation
from ._folder import CHECKPOINTS, Folder
from ._given import GivenFile, GivenModel
from ._pieces import Pieces
from ._search import as_tuned
from ._table import Table
from ._weights import KeptModel, Trained, TrainingRecord, with_weights

_PACKAGES = ("gccs-plugin", "torch", "torchvision", "timm", "adversarial-robustness-toolbox")


@dataclass(frozen=True)
class Job:
    row: Defense | GivenFile
    seed: int

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def is_fine_tuned(self) -> bool:
        return isinstance(self.row, Defense) and self.row.fine_tuned

    @property
    def checkpoint(self) -> str:
        stem = f"{self.name}-seed{self.seed}"
        if isinstance(self.row, GivenFile):
            stem = f"given-{self.name.removesuffix('.safetensors')}"
        return f"{CHECKPOINTS}/{stem.replace(':', '-')}.safetensors"  # Windows allows no colon.


@dataclass(frozen=True)
class RowRunner:
    table: Table
    folder: Folder
    pieces: Pieces
    tuning: Mapping[str, Tuning]

    def run(self, job: Job) -> Run:
        run = self.finished(job)
        if run is None:
            self.pieces.write(["run", self._key(job)], run := self._measure(job))
        if isinstance(job.row, Defense):
            self._kept(job).discard()
        return run

    def finished(self, job: Job) -> Run | None:
        return self.pieces.read(["run", self._key(job)], Run)

    def forget(self, job: Job) -> None:
        """Once results.json has a run, that record is the only one."""
        self.pieces.discard(["run", self._key(job)])

    def trained(self, job: Job) -> Trained:
        kept, trainer = self._kept(job), self.table.trainer

        def fit(snapshot: Path) -> Trained:
            start, earlier = None, TrainingRecord()
            if job.is_fine_tuned:
                start, earlier = self.trained(Job(self.table.baseline, job.seed))
            model, outcome = trainer.fit(kept.defense, job.seed, start=start, snapshot=snapshot)
            epochs = earlier.epochs + trainer.schedule(kept.defense).epochs
            chosen, history = earlier.epochs + outcome.epoch, earlier.history + outcome.history
            return model, TrainingRecord(epochs, chosen, outcome.diverged, history)

        return kept.trained(fit)

    def with_checkpoint(self, job: Job, run: Run) -> Run:
        """For a run that has none, if its weights are still to be had."""
        if self.folder.files.is_foreign(job.checkpoint):
            return run
        if isinstance(job.row, GivenFile):
            given = GivenModel(job.row, self.table.trainer)
            return replace(run, checkpoint=self.folder.write_checkpoint(job.checkpoint, given.save))
        if (path := bare_weights(self.folder.path, run)) is None:
            return run
        try:
            state = safetensors.torch.load_file(path)
        except SafetensorError:
            return run
        model = with_weights(self.table.trainer, self._kept(job).defense, state)
        return replace(run, checkpoint=self._save(job, model))

    def _key(self, job: Job) -> list[object]:
        tuning = self.tuning.get(job.name)
        start = self._key(Job(self.table.baseline, job.seed)) if job.is_fine_tuned else None
        return [job.row.identity, job.seed, tuning and tuning.hyperparameters, start]

    def _kept(self, job: Job) -> KeptModel:
        assert isinstance(job.row, Defense)
        defense = as_tuned(job.row, self.tuning)
        return KeptModel(self.table.trainer, self.pieces, defense, self._key(job))

    def _save(self, job: Job, model: GCCSClassifier) -> str:
        defense, trainer = self._kept(job).defense, self.table.trainer
        save = partial(save_trained, model, trainer=trainer, defense=defense, seed=job.seed)
        return self.folder.write_checkpoint(job.checkpoint, save)

    def _measure(self, job: Job) -> Run:
        trainer, plan = self.table.trainer, self.table.plan
        model: nn.Module
        if isinstance(job.row, GivenFile):
            given = GivenModel(job.row, trainer)
            model, is_gccs, caveat = given.model, True, " ".join(given.warnings).rstrip(".") or None
            run = Run(
                job.name,
                job.seed,
                job.row.source,
                job.row.path.stem,
                checkpoint=self.folder.write_checkpoint(job.checkpoint, given.save),
                caveat=caveat,
                given_input=given.notes,
            )
        else:
            (model, training), defense = self.trained(job), self._kept(job).defense
            schedule, is_gccs = trainer.schedule(defense), defense.is_gccs
            tuning = self.tuning.get(job.name)
            run = Run(
                job.name,
                job.seed,
                job.row.source,
                job.row.title,
                trainer.settings_text(defense),
                epochs=training.epochs,
                chosen_epoch=training.chosen_epoch,
                diverged=training.diverged,
                weight_decay=schedule.weight_decay,
                learning_rate=schedule.learning_rate,
                checkpoint=self._save(job, model),
                protocol_version=tuning.protocol_version if tuning else PROTOCOL_VERSION,
            )
            self.folder.write_history(job.checkpoint, training.history)

        evaluation = Evaluation(model, trainer.data, plan, job.seed, self.pieces, self._key(job))
        simplex = model.simplex if is_gccs and isinstance(model, GCCSClassifier) else None
        with model.register_forward_pre_hook(tick):
            run = evaluation.completed(run, simplex)
        evaluation.discard_examples()
        note(f"{job.name}, seed {job.seed}: {run.collapsed or _scores(run)}")
        return replace(run, environment=_environment(trainer.device, plan))


def _scores(run: Run) -> str:
    clean, worst = (run.outcomes[column].accuracy for column in (CLEAN, WORST_CASE))
    return f"clean {clean:.1%}, worst case {worst:.1%}"


def _environment(device: torch.device, plan: AttackPlan) -> str:
    hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    if device.type != "cpu":
        hardware = device_name(device)
    optional = (name for attack in plan.attacks for name in attack.packages())
    packages = dict.fromkeys((*_PACKAGES, *optional))
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in packages)])
