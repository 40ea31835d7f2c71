"""Training that is kept in the output folder, so that it resumes and is never repeated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from gccs_plugin import GCCSClassifier
from gccs_plugin.torch_guards.weights import load_weights

from ..defenses import BASELINE, Defense
from ..training import EpochRecord, Trainer
from ._pieces import Pieces


@dataclass(frozen=True)
class TrainingRecord:
    """The epochs include those of the model that a fine-tuned row starts from."""

    epochs: int | float = 0
    chosen_epoch: int | float = 0
    diverged: bool = False
    history: tuple[EpochRecord, ...] = ()


Trained = tuple[GCCSClassifier, TrainingRecord]


@dataclass(frozen=True)
class KeptModel:
    trainer: Trainer
    pieces: Pieces
    defense: Defense
    key: object

    def trained(self, fit: Callable[[Path], Trained]) -> Trained:
        """`fit` takes the path for its snapshots, and runs only if there are no sound weights."""
        key, snapshot = (
            ["model", self.key],
            self.pieces.file(["snapshot", self.key], ".safetensors"),
        )
        record = self.pieces.read(key, TrainingRecord)
        state = None if record is None else self.pieces.read_tensors(key)
        if record is None or state is None:
            model, record = fit(snapshot)
            state = model.state_dict()
            self.pieces.write_tensors(key, state)
            self.pieces.write(key, record)
        snapshot.unlink(missing_ok=True)
        # Rebuilt even when just trained, so that a resumed run attacks the very same model.
        return with_weights(self.trainer, self.defense, state), record

    def discard(self) -> None:
        """Free the disk, unless a fine-tuned row may yet start from it."""
        if self.defense.name != BASELINE:
            self.pieces.discard(["model", self.key])
            self.pieces.discard_tensors(["model", self.key])


def with_weights(trainer: Trainer, defense: Defense, state: Mapping[str, Tensor]) -> GCCSClassifier:
    model = trainer.untrained(Defense.parse(BASELINE), 0)
    load_weights(model, state)
    model.head.simplex = defense.simplex(model.num_classes)
    return model.to(memory_format=torch.channels_last).eval()
