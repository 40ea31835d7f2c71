"""Short runs in a plain PyTorch loop, as a user of the plugin would write them."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

import gccs_bench
from gccs_bench.data.dataset import DataSplits, Split
from gccs_bench.data.loading import load_dataset
from gccs_bench.tables.records import Outcomes

from .records import Record

# A step's loss, from a batch of images, their labels and the share of the run that is over.
StepLoss = Callable[[Tensor, Tensor, float], Tensor]

CLASSES = 10
_DECAY_SHARE = 1 / 3  # The learning rate falls linearly to zero in this last share of a run.


@dataclass(frozen=True)
class DataSources:
    data_dir: Path
    cifar10: str

    @staticmethod
    def add_flags(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--data-dir", type=Path, default=Path("data"))
        parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")

    def load(self, name: str) -> DataSplits:
        return _load_once(self.cifar10 if name == "cifar10" else name, self.data_dir)


_load_once = cache(load_dataset)


def strided_network(channels: int, *, batch_norm: bool) -> nn.Module:
    """Build two strided convolutions and a hidden layer, for images of 28 to 32 pixels a side."""
    normalization = nn.BatchNorm2d if batch_norm else nn.Identity
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5, stride=3, padding=1), normalization(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), normalization(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 5 * 5, 100), nn.ReLU(), nn.Linear(100, CLASSES)),
    )


def fit(
    model: nn.Module,
    loss: StepLoss,
    images: Split,
    *,
    steps: int,
    batch_size: int,
    learning_rate: float,
    weight_decay: float = 0.0,
) -> None:
    """Train with AdamW on random batches, and leave the model in eval mode."""
    optimizer = torch.optim.AdamW(
        model.parameters(), learning_rate, weight_decay=weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (1 - step / steps) / _DECAY_SHARE)
    )
    model.train()
    for step, rows in enumerate(torch.randint(len(images), (steps, batch_size))):
        optimizer.zero_grad()
        loss(*images[rows].tensors(), (step + 1) / steps).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def audited(model: nn.Module, images: Split, eps: float, effort: str = "standard") -> Record:
    """Audit the model, and record which images it has right, clean and under attack."""
    report = gccs_bench.audit(model, *images.tensors(), eps=eps, normalize=False, effort=effort)
    return {"clean": Outcomes.of(report.correct), "robust": Outcomes.of(report.survived)}
