"""Small networks that the studies train once and keep."""

from pathlib import Path

import torch
from torch import nn

import gccs_bench
from gccs_bench.checkpoints import save_trained
from gccs_bench.data import Dataset, Split
from gccs_bench.defenses import Defense
from gccs_bench.experiment import Training
from gccs_bench.training import Trainer


def trained(
    path: Path, data: Dataset, setup: Training, name: str, seed: int, images: Split | None = None
) -> nn.Module:
    if not path.exists():
        trainer, defense = Trainer(data, setup, torch.device("cpu")), Defense.parse(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        save_trained(trainer.fit(defense, seed, images=images)[0], path, trainer, defense, seed)
    return gccs_bench.load(path)
