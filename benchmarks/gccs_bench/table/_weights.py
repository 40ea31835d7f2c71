"""Training that is kept in the output folder, so that it resumes and is never repeated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch

from gccs_plugin import GCCSClassifier
from gccs_plugin.storage.files import write_atomically

from ..defenses import BASELINE, Defense
from ..training import Trainer
from ._folder import Folder


@dataclass(frozen=True)
class Training:
    """The epochs include those of the model that a fine-tuned row starts from."""

    epochs: int | float = 0
    chosen_epoch: int | float = 0
    diverged: bool = False


@dataclass(frozen=True)
class KeptModel:
    trainer: Trainer
    folder: Folder
    defense: Defense
    key: object

    @property
    def file(self) -> Path:
        return self.folder.file(["weights", self.key], ".safetensors")

    def trained(
        self, fit: Callable[[Path], tuple[GCCSClassifier, Training]]
    ) -> tuple[GCCSClassifier, Training]:
        """`fit` takes the path for its snapshots, and runs only if there are no weights yet."""
        snapshot = self.folder.file(["snapshot", self.key], ".safetensors")

        def fit_and_keep() -> Training:
            model, training = fit(snapshot)
            state = {
                name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()
            }
            write_atomically(self.file, safetensors.torch.save(state))
            return training

        training = self.folder.once(["training", self.key], Training, fit_and_keep)
        snapshot.unlink(missing_ok=True)
        # Read back even when just trained, so that a resumed run attacks the very same model.
        return self.read(), training

    def read(self) -> GCCSClassifier:
        model = self.trainer.untrained(Defense.parse(BASELINE), 0)
        content = self.folder.workers.visible(self.file).read_bytes()
        model.load_state_dict(safetensors.torch.load(content))
        model.head.simplex = self.defense.simplex(model.num_classes)
        return model.to(memory_format=torch.channels_last).eval()

    def discard(self) -> None:
        """Free the disk, unless a fine-tuned row may yet start from it."""
        if self.defense.name != BASELINE:
            self.folder.forget(["training", self.key])
            self.file.unlink(missing_ok=True)
