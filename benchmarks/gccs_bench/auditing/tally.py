"""Adding up the results of an audit's chunks, without keeping all their images in memory."""

import hashlib
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np
import torch
from torch import Tensor

from gccs_adapters.guard import abstains, label_outputs

from ..measures import WarningRecord, first_of_each_kind
from ..storage.work import Work
from .attacks.model import ModelUnderAttack
from .attacks.search import NearestExamples, Search
from .figures import ABSTAINED, ShownImages, keep_for_page
from .images import CHUNK_BYTES


class Spool:
    """Joins chunks of images in a temporary file, so that memory does not grow with them."""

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


def copied_off(tensor: Tensor) -> Tensor:
    """Return a copy that does not map the tensor's file. A large one maps a temporary file."""
    if tensor.nbytes <= CHUNK_BYTES or tensor.dtype != torch.float32:
        return tensor.clone()
    spool = Spool()
    spool.add(tensor[:1])
    spool.add(tensor[1:])
    return spool.joined()


@dataclass
class CleanTally:
    """Holds the labels, and the model's outputs with no attack."""

    labels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    predictions: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    correct: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.bool))
    top_gaps: Tensor = field(default_factory=lambda: torch.zeros(0))
    chances: Tensor = field(default_factory=lambda: torch.zeros(0))  # Only a random model has any.
    brightest: float = 0.0
    num_classes: int = 0
    abstains: bool = False
    _pixels: "hashlib._Hash" = field(default_factory=hashlib.sha256)

    def add(self, model: ModelUnderAttack) -> None:
        self.chances = torch.cat([self.chances, model.chances])
        self.correct = torch.cat([self.correct, model.correct])
        self.labels = torch.cat([self.labels, model.y])
        self.predictions = torch.cat([self.predictions, _reported(model.predictions, model)])
        if not label_outputs(model.network):  # A model that returns labels has no softmax.
            self.top_gaps = torch.cat([self.top_gaps, model.top_gap])
        self.brightest = max(self.brightest, float(model.x.max()))
        self.abstains = abstains(model.network)
        self.num_classes = model.num_classes - 1 if self.abstains else model.num_classes
        for images in model.x.split(model.batch_size):
            self._pixels.update(images.cpu().numpy().data)

    @property
    def identity(self) -> str:
        """Return a digest of the images and labels, which does not depend on their batches."""
        return hashlib.sha256(self._pixels.digest() + self.labels.numpy().tobytes()).hexdigest()


@dataclass(frozen=True)
class AttackCounts:
    """Counts images by how the attacks fared on them, for `by_attack` and for the warnings."""

    warnings: list[WarningRecord]  # These come from the examination of the gradients.
    left_after: dict[str, float] = field(default_factory=dict)
    broken_by: dict[str, int] = field(default_factory=dict)
    attacked: int = 0
    without_gradient: int = 0
    spared_by_stock_pgd: int = 0

    def __add__(self, other: "AttackCounts") -> "AttackCounts":
        left = {name: self.left_after.get(name, 0) + n for name, n in other.left_after.items()}
        return AttackCounts(
            first_of_each_kind([*self.warnings, *other.warnings]),
            self.left_after | left,
            Counter(self.broken_by) + Counter(other.broken_by),
            self.attacked + other.attacked,
            self.without_gradient + other.without_gradient,
            self.spared_by_stock_pgd + other.spared_by_stock_pgd,
        )


@dataclass(frozen=True)
class AttackResult:
    """Holds what was found for each image, at one budget or in the search for distances."""

    counts: AttackCounts
    adversarial: Tensor
    survived: Tensor
    predictions: Tensor
    sizes: Tensor  # These are the norms of the perturbations.
    chances: Tensor  # It is empty unless the model is random.

    @classmethod
    def at_budget(
        cls, search: Search, warnings: list[WarningRecord], spared: int
    ) -> "AttackResult":
        """Return a search's result. `spared` counts the images on which only plain PGD failed."""
        sizes = torch.zeros(len(search.adversarial))
        for rows in search.model.batches():
            change = search.model.on_device(search.adversarial, rows) - search.model.images(rows)
            sizes[rows] = search.norm.size(change).flatten().cpu()
        attacked, blind = int(search.attacked.sum()), int(search.without_gradient.sum())
        counts = AttackCounts(
            warnings, search.left_after, search.broken_by, attacked, blind, spared
        )
        predictions = _reported(search.predictions, search.model)
        return cls(counts, search.adversarial, search.survived, predictions, sizes, search.chances)

    @classmethod
    def of_distances(
        cls, nearest: NearestExamples, warnings: list[WarningRecord]
    ) -> "AttackResult":
        predictions, sizes = _reported(nearest.predictions, nearest.model), nearest.distances
        counts = AttackCounts(warnings)
        return cls(counts, nearest.points, sizes.isinf(), predictions, sizes, torch.zeros(0))

    @classmethod
    def stored_in(cls, work: Work) -> "AttackResult | None":
        counts, tensors = work.record(AttackCounts), work.tensors()
        return cls(counts, **tensors) if counts and tensors else None

    def store_in(self, work: Work) -> None:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        work.write(tensors, self.counts)


class AttackTally:
    """Joins the chunks' results at one budget, and keeps a few examples for the page."""

    def __init__(self) -> None:
        self.results, self.spool = list[AttackResult](), Spool()
        self.shown_images: ShownImages = {}

    def add(self, result: AttackResult, model: ModelUnderAttack) -> None:
        self.spool.add(result.adversarial)
        self.results.append(replace(result, adversarial=torch.zeros(0)))
        was_right = model.correct & (model.predictions == model.y)
        rows = (was_right & ~result.survived & (result.predictions != model.y)).nonzero().flatten()
        # Perturbations of a middling size come first, so that the page shows typical ones.
        sizes = result.sizes[rows]
        rows = rows[(sizes - sizes.median()).abs().argsort(stable=True)]
        pair = model.x, result.adversarial
        keep_for_page(self.shown_images, pair, model.y, result.predictions, rows)

    def joined(self) -> AttackResult:
        def column(name: str) -> Tensor:
            return torch.cat([getattr(result, name) for result in self.results])

        counts = sum((result.counts for result in self.results), AttackCounts([]))
        columns = map(column, ("survived", "predictions", "sizes", "chances"))
        return AttackResult(counts, self.spool.joined(), *columns)


def _reported(predictions: Tensor, model: ModelUnderAttack) -> Tensor:
    """Return the predictions with -1 for the column that the guard gives to abstentions."""
    is_abstention = (predictions == model.num_classes - 1) & abstains(model.network)
    return predictions.masked_fill(is_abstention, ABSTAINED)
