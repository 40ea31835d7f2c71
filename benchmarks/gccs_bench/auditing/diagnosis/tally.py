"""What an audit has found so far, over all its chunks of images."""

import hashlib
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import IO

import numpy as np
import torch
from torch import Tensor

from ..attacks.model import ModelUnderAttack
from ..attacks.nearest import NearestExamples
from ..attacks.search import Search


class Spool:
    """Several chunks wait in a temporary file, so that memory does not grow with the images."""

    def __init__(self) -> None:
        self.first: Tensor | None = None
        self.file: IO[bytes] | None = None

    def add(self, images: Tensor) -> None:
        if self.first is None:
            self.first = images
            return
        if self.file is None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.file.write(self.first.cpu().numpy().data)
            self.first = self.first[:0].clone()
        self.file.write(images.cpu().numpy().data)

    def joined(self) -> Tensor:
        assert self.first is not None
        if self.file is None:
            return self.first
        with self.file as file:  # The mapping outlives it.
            file.flush()
            mapped = np.memmap(file, np.float32, "r+")
        return torch.from_numpy(mapped).view(-1, *self.first.shape[1:])


@dataclass
class CleanTally:
    labels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    predictions: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    correct: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    top_gaps: Tensor = field(default_factory=lambda: torch.zeros(0))
    chances: list[Tensor] = field(default_factory=list)  # Of a random model alone.
    brightest: float = 0.0
    num_classes: int = 0
    _pixels: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def add(self, model: ModelUnderAttack) -> None:
        self.correct = torch.cat([self.correct, model.correct])
        self.labels = torch.cat([self.labels, model.y])
        self.predictions = torch.cat([self.predictions, model.predictions])
        self.top_gaps = torch.cat([self.top_gaps, model.top_gap])
        self.brightest = max(self.brightest, float(model.x.max()))
        self.num_classes = model.num_classes
        for images in model.x.split(model.batch_size):
            self._pixels.update(images.cpu().numpy().data)

    @property
    def identity(self) -> str:
        """The same for the same images and labels in the same order, however they were batched."""
        return hashlib.sha256(self._pixels.digest() + self.labels.numpy().tobytes()).hexdigest()


@dataclass
class AttackTally:
    """At one budget. The counts are of images."""

    survived: list[Tensor] = field(default_factory=list)
    adversarial: Spool = field(default_factory=Spool)
    predictions: list[Tensor] = field(default_factory=list)
    sizes: list[Tensor] = field(default_factory=list)  # Of the examples' changes.
    chances: list[Tensor] = field(default_factory=list)
    left_after: dict[str, float] = field(default_factory=dict)
    broken_by: Counter[str] = field(default_factory=Counter)
    total: int = 0
    attacked: int = 0
    without_gradient: int = 0
    spared_by_stock_pgd: int = 0

    def add(self, search: Search, spared_by_stock_pgd: int) -> None:
        self.survived.append(search.survived)
        self.adversarial.add(search.worst)
        self.predictions.append(search.predictions)
        self.sizes.append(sizes := torch.zeros(len(search.worst)))
        for rows in search.model.batches():
            change = search.on_device(search.worst, rows) - search.model.images(rows)
            sizes[rows] = search.norm.size(change).flatten().cpu()
        for stage, left in search.left_after.items():
            self.left_after[stage] = self.left_after.get(stage, 0) + left
        self.broken_by.update(search.broken_by)
        self.total += len(search.still_robust)
        self.attacked += int(search.attacked.sum())
        self.without_gradient += int(search.without_gradient.sum())
        self.spared_by_stock_pgd += spared_by_stock_pgd


@dataclass
class DistanceTally:
    distances: list[Tensor] = field(default_factory=list)
    predictions: list[Tensor] = field(default_factory=list)
    adversarial: Spool = field(default_factory=Spool)

    def add(self, nearest: NearestExamples) -> None:
        self.distances.append(nearest.distances)
        self.predictions.append(nearest.predictions)
        self.adversarial.add(nearest.points)
