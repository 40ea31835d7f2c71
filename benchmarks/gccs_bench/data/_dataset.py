"""Labelled images, in memory or on disk, behind one interface."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ..warning import WarningRecord

_STATISTICS_SAMPLE = 2000
_LEAST_STD = 1e-3
DIGEST_BYTES = 8


class Facts(NamedTuple):
    """About one image as it is stored, before any resizing."""

    digest: bytes
    low: float
    high: float
    coloured: bool = False
    deep: bool = False  # Whether its file has 16 bits a pixel.


def image_digest(pixels: np.ndarray) -> bytes:
    """Of H×W×3 pixels. Checkpoints store these, so the formula is part of their format."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:DIGEST_BYTES]


def as_floats(pixels: Tensor) -> Tensor:
    return pixels.float().div_(255) if pixels.dtype == torch.uint8 else pixels


class Images(Protocol):
    def read(self, positions: Tensor) -> Tensor:
        """N×C×H×W images: bytes, or float32 in [0, 1]."""

    def digest(self) -> str:
        """A text that changes when any image does."""

    def facts(self, positions: Tensor) -> list[Facts]: ...


class ImagesInMemory:
    def __init__(self, pixels: Tensor) -> None:
        """`pixels` is N×C×H×W: uint8, or float32 in [0, 1]."""
        self.pixels = pixels.contiguous()

    def read(self, positions: Tensor) -> Tensor:
        return self.pixels.index_select(0, positions)

    def digest(self) -> str:
        return hashlib.sha256(self.pixels.numpy().data).hexdigest()

    def facts(self, positions: Tensor) -> list[Facts]:
        white = 255 if self.pixels.dtype == torch.uint8 else 1
        images = self.pixels.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
        return [
            Facts(image_digest(image), float(image.min()) / white, float(image.max()) / white)
            for image in (images[at] for at in positions.tolist())
        ]


@dataclass(frozen=True)
class Split:
    images: Images
    positions: Tensor
    labels: Tensor

    @classmethod
    def whole(cls, images: Images, labels: Tensor) -> "Split":
        return cls(images, torch.arange(len(labels)), labels.long())

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Split":
        return Split(self.images, self.positions[rows], self.labels[rows])

    def tensors(self) -> tuple[Tensor, Tensor]:
        return as_floats(self.images.read(self.positions).contiguous()), self.labels

    def facts(self) -> list[Facts]:
        return self.images.facts(self.positions)

    def renumbered(self, old_names: Sequence[str], new_names: Sequence[str]) -> "Split":
        places = {name: index for index, name in enumerate(new_names)}
        moved = torch.tensor([places[name] for name in old_names])
        return replace(self, labels=moved[self.labels])

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size):
            yield self[start : start + size].tensors()

    def sample(self, count: int | None, seed: int = 0) -> "Split":
        """A fixed random choice, since files are often sorted by class. Smaller ones nest."""
        return self[self._shuffled(seed)[:count]]

    def hold_out(self, share: float, fold: int = 0) -> tuple["Split", "Split"]:
        """The rest, and a fixed share of each class. Each class keeps an image in the rest.

        Each fold holds the next images, so folds are disjoint until they have used a class up.
        """
        order = self._shuffled()
        by_class = order[self.labels[order].argsort(stable=True)]
        held = torch.zeros(len(self), dtype=torch.bool)
        for rows in by_class.split(self.labels.bincount().tolist()):
            size = min(max(round(share * len(rows)), 1), len(rows) - 1)
            held[rows.roll(-fold * size)[:size]] = True
        if not held.any():
            raise ValueError("Cannot hold out any image: each class has only one.")
        return self[~held], self[held]

    def _shuffled(self, seed: int = 0) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class Dataset:
    name: str
    train: Split
    test: Split
    class_names: tuple[str, ...]
    warnings: tuple[WarningRecord, ...] = ()
    on_disk: bool = False
    unsplit_folder: Path | None = None  # Where the test set is a held-out fifth.
    validation: Split | None = None

    def __post_init__(self) -> None:
        if len(self.class_names) < 2:
            raise ValueError(
                f"{self.name} has one class, {self.class_names[0]!r}; a classifier needs two."
            )

    def in_class_order(self, names: tuple[str, ...]) -> "Dataset":
        train, test = (one.renumbered(self.class_names, names) for one in (self.train, self.test))
        return replace(self, train=train, test=test, class_names=names)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.train[:1].tensors()[0].shape
        return channels, height, width

    @cached_property
    def statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, from a sample of the training images."""
        sample = self.train.sample(_STATISTICS_SAMPLE)
        moments = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for x, _ in sample.batches(100):
            powers = torch.stack([x.double(), x.double().square()])
            moments += powers.mean(dim=(3, 4)).sum(dim=1) / len(sample)
        std = (moments[1] - moments[0].square()).clamp_min(_LEAST_STD**2).sqrt()
        return moments[0].round(decimals=4).tolist(), std.round(decimals=4).tolist()

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.shape, self.class_names]).encode())
        for split in filter(None, (self.train, self.test, self.validation)):
            digest.update(split.images.digest().encode())
            digest.update(torch.stack([split.positions, split.labels]).numpy().data)
        return digest.hexdigest()[:16]
