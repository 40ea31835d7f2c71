"""One row at one seed: train or load its model, then attack it."""

import platform
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.common.storage import write_atomically

from ..checkpoints import check_fits, load
from ..defenses import BASELINE, Defense
from ..progress import note
from ..results import Run, Tuning
from ..training import Trainer
from ..user_code import file_digest
from ._evaluation import AttackPlan, Evaluation
from ._folder import Folder
from ._tuning import picked

_PACKAGES = ("gccs-plugin", "torch", "torchvision", "timm", "adversarial-robustness-toolbox")


@dataclass(frozen=True)
class Job:
    row: Defense | Path
    seed: int

    @property
    def name(self) -> str:
        return self.row.name

    @property
    def source(self) -> str | None:
        """For a user's file or function, a digest that changes when it does."""
        return file_digest(self.row) if isinstance(self.row, Path) else self.row.source

    @property
    def key(self) -> list[object]:
        return [self.name, self.seed, self.source]


@dataclass(frozen=True)
class Training:
    """The epochs include those of the model that a fine-tuned row starts from."""

    epochs: int | float = 0
    chosen_epoch: int | float = 0
    diverged: bool = False


@dataclass(frozen=True)
class RowRunner:
    trainer: Trainer
    plan: AttackPlan
    folder: Folder
    tuning: dict[str, Tuning]

    def run(self, job: Job) -> Run:
        return self.folder.once(["run", job.key], Run, lambda: self._measure(job))

    def has_run(self, job: Job) -> bool:
        return self.folder.file(["run", job.key], ".json").exists()

    def trained(self, job: Job) -> tuple[GCCSClassifier, Training]:
        assert isinstance(job.row, Defense)
        defense = picked(job.row, self.tuning)
        weights = self.folder.file(["weights", job.key], ".safetensors")
        snapshot = self.folder.file(["snapshot", job.key], ".safetensors")

        def fit() -> Training:
            start, earlier = None, Training()
            if defense.fine_tuned:
                start, earlier = self.trained(Job(Defense.parse(BASELINE), job.seed))
            model, outcome = self.trainer.fit(defense, job.seed, start=start, snapshot=snapshot)
            state = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
            write_atomically(weights, safetensors.torch.save(state))
            setup = self.trainer.setup
            own = setup.fine_tune_epochs if defense.fine_tuned else setup.schedule.epochs
            return Training(earlier.epochs + own, earlier.epochs + outcome.epoch, outcome.diverged)

        training = self.folder.once(["training", job.key], Training, fit)
        snapshot.unlink(missing_ok=True)
        # Read back even when just trained, so that a resumed run attacks the very same model.
        model = self.trainer.untrained(Defense.parse(BASELINE), job.seed)
        model.load_state_dict(safetensors.torch.load(weights.read_bytes()))
        model.head.simplex = defense.simplex(model.num_classes)
        return model.to(memory_format=torch.channels_last).eval(), training

    def _measure(self, job: Job) -> Run:
        model: nn.Module
        if isinstance(job.row, Path):
            model = load_row(job.row, self.trainer)
            run, is_gccs = Run(job.name, job.seed, job.source, job.row.stem), True
        else:
            model, training = self.trained(job)
            setting = picked(job.row, self.tuning).settings_text
            run = Run(job.name, job.seed, job.source, job.row.title, setting, **vars(training))
            is_gccs = job.row.is_gccs

        evaluation = Evaluation(model, self.trainer.data, self.plan, job.seed, self.folder, job.key)
        simplex = model.simplex if is_gccs and isinstance(model, GCCSClassifier) else None
        run = evaluation.completed(run, simplex)
        evaluation.discard_examples()
        scores = (
            f"{name.replace('_', ' ')} {outcomes.accuracy:.1%}"
            for name, outcomes in run.outcomes.items()
        )
        note(f"{job.name}, seed {job.seed}: {run.collapsed or ', '.join(scores)}")
        return replace(run, environment=_environment(self.trainer.device, self.plan))


def load_row(path: Path, trainer: Trainer) -> nn.Module:
    model = load(path)
    check_fits(model, trainer.data, str(path))
    try:
        with torch.no_grad():
            width = model(trainer.data.test[:1].tensors()[0]).shape[1]
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{path} fails on the images of {trainer.data.name}: {error}") from error
    if width != len(trainer.data.class_names):
        raise ValueError(f"{path} has {width} outputs for {len(trainer.data.class_names)} classes.")
    return model.to(trainer.device)


def _environment(device: torch.device, plan: AttackPlan) -> str:
    hardware = f"{platform.machine()} CPU, threads: {torch.get_num_threads()}"
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    optional = (name for attack in plan.attacks for name in attack.packages())
    packages = dict.fromkeys((*_PACKAGES, *optional))
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in packages)])
