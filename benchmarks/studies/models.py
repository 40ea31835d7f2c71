"""Small networks that the studies train once and keep."""

from pathlib import Path

import torch
from torch import nn

import gccs_bench
from gccs_bench.data.dataset import DataSplits, Split
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Training
from gccs_bench.training.trainer import Trainer
from gccs_plugin._support.files import write_atomically


def trained(
    path: Path,
    data: DataSplits,
    setup: Training,
    defense: Defense | str,
    seed: int,
    images: Split | None = None,
) -> nn.Module:
    if not path.exists():
        trainer = Trainer(data, setup, torch.device("cpu"))
        if isinstance(defense, str):
            defense = Defense.parse(defense)
        path.parent.mkdir(parents=True, exist_ok=True)
        model, _ = trainer.fit(defense, seed, images=images)
        write_atomically(path, trainer.checkpoint(model, defense, seed))
    return gccs_bench.load(path)
