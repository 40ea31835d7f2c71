"""One row at one seed: train or load its model, then attack it."""

import hashlib
import inspect
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from gccs_plugin import GCCSClassifier
from gccs_plugin._storage import write_atomically

from .._checkpoints import check_fits, load
from .._defenses import BASELINE, PARTS, Defense
from .._networks import import_object
from .._progress import note
from .._results import Json
from .._trainer import Trainer, set_targets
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
        if isinstance(self.row, Path):
            return _file_digest(self.row)
        return None if self.row.settings else source_digest(self.row.parts[0][0])

    @property
    def key(self) -> list[object]:
        return [self.name, self.seed, self.source]


def source_digest(reference: str) -> str | None:
    """Of the file that `module:name` names."""
    module = inspect.getmodule(import_object(reference))
    file = getattr(module, "__file__", None)
    return _file_digest(Path(file)) if file else None


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@dataclass(frozen=True)
class Worker:
    trainer: Trainer
    plan: AttackPlan
    folder: Folder
    tuning: Json

    def run(self, job: Job) -> Json:
        return self.folder.once(["run", job.key], lambda: self._measure(job))

    def has_run(self, job: Job) -> bool:
        return self.folder.file(["run", job.key], ".json").exists()

    def trained(self, job: Job) -> tuple[GCCSClassifier, Json]:
        assert isinstance(job.row, Defense)
        defense = picked(job.row, self.tuning)
        weights = self.folder.file(["weights", job.key], ".safetensors")
        snapshot = self.folder.file(["snapshot", job.key], ".safetensors")

        def fit() -> Json:
            start, earlier = None, {"epochs": 0}
            if defense.fine_tuned:
                start, earlier = self.trained(Job(Defense.parse(BASELINE), job.seed))
            model, outcome = self.trainer.fit(defense, job.seed, start=start, snapshot=snapshot)
            state = {name: value.contiguous().clone() for name, value in model.state_dict().items()}
            write_atomically(weights, safetensors.torch.save(state))
            setup = self.trainer.setup
            own = setup.fine_tune_epochs if defense.fine_tuned else setup.schedule.epochs
            return {
                "epochs": earlier["epochs"] + own,
                "chosen_epoch": earlier["epochs"] + outcome.epoch,
                "diverged": outcome.diverged,
            }

        facts = self.folder.once(["training", job.key], fit)
        snapshot.unlink(missing_ok=True)
        # Read back even when just trained, so that a resumed run attacks the very same model.
        model = self.trainer.untrained(Defense.parse(BASELINE), job.seed)
        model.load_state_dict(safetensors.torch.load(weights.read_bytes()))
        set_targets(model, defense)
        return model.to(memory_format=torch.channels_last).eval(), facts

    def _measure(self, job: Job) -> Json:
        model: nn.Module
        record: Json = {"row": job.name, "seed": job.seed, "source": job.source}
        if isinstance(job.row, Path):
            model = load_row(job.row, self.trainer)
            record["title"], is_gccs = job.row.stem, isinstance(model, GCCSClassifier)
        else:
            model, facts = self.trained(job)
            settings = picked(job.row, self.tuning).settings
            shown = ", ".join(f"{PARTS[name].setting} {settings[name]:g}" for name in settings)
            record |= {"title": job.row.title, "setting": shown, **facts}
            is_gccs = job.row.objective == "gccs"

        evaluation = Evaluation(model, self.trainer.data, self.plan, job.seed, self.folder, job.key)
        simplex = model.simplex if is_gccs and isinstance(model, GCCSClassifier) else None
        record |= evaluation.run(simplex)
        evaluation.discard_examples()
        if record.get("diverged"):
            record["collapsed"] = "its loss was not finite"
        scores = (
            f"{name.replace('_', ' ')} {outcome['correct'] / outcome['images']:.1%}"
            for name, outcome in record["outcomes"].items()
        )
        note(f"{job.name}, seed {job.seed}: {record['collapsed'] or ', '.join(scores)}")
        return record | {"environment": _environment(self.trainer.device, self.plan)}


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
    optional = {"torchattacks": plan.toolkit == "torchattacks"}
    optional["pyautoattack"] = "autoattack" in plan.attacks
    packages = (*_PACKAGES, *(name for name, used in optional.items() if used))
    return "; ".join([hardware, *(f"{name} {version(name)}" for name in packages)])
