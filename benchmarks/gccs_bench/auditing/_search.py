"""The state of one audit: which images still stand, and the worst point found for each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gccs_adapters.attacks import Threat
from gccs_plugin.common.margins import margins
from gccs_plugin.common.norms import Ball, Norm

from ._model import ModelUnderAttack


class Search:
    """Holds one image and a few numbers for each image. Attacks see a batch at a time."""

    standing: Tensor
    worst: Tensor
    margin: Tensor
    predictions: Tensor

    def __init__(
        self, model: ModelUnderAttack, eps: float, norm: Norm, smaller: "Search | None" = None
    ) -> None:
        """What a search with a `smaller` eps broke stays broken, and is not attacked again."""
        self.model, self.eps, self.norm = model, eps, norm
        self.attacked = smaller.standing if smaller else model.correct
        self.standing = self.attacked.clone()
        self.worst = (smaller.worst if smaller else model.x).clone()
        self.margin = (smaller.margin if smaller else model.margin).clone()
        self.predictions = (smaller.predictions if smaller else model.predictions).clone()
        self.without_gradient = torch.zeros_like(self.standing)
        self.left_after: dict[str, int] = {}
        self.broken_by: dict[str, int] = {}
        self._confirmed = ~self.standing

    def rows(self) -> Tensor:
        return self.standing.nonzero().squeeze(1)

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        return iter(rows.split(self.model.batch_size) if len(rows) else ())

    def ball(self, rows: Tensor) -> Ball:
        return Ball(self.model.images(rows), self.eps, self.norm)

    def record(self, rows: Tensor, points: Tensor, z: Tensor) -> Tensor:
        """Keep the points that are worse than any before; return which rows still stand."""
        labels = self.model.y[rows].to(z.device)
        fooled = (z.argmax(dim=1) != labels).cpu()
        margin = margins(z, labels).cpu()
        score = margin.masked_fill(fooled, torch.inf)
        chosen = (self.standing[rows] & (score > self.margin[rows])).nonzero().squeeze(1)
        # An image may be in the batch once for each of several rivals: take its best point alone.
        order = chosen[score[chosen].argsort(stable=True)].tolist()
        best = list(dict(zip(rows[order].tolist(), order, strict=True)).values())
        self.worst[rows[best]] = points[best].to(self.worst.device)
        self.margin[rows[best]] = margin[best]
        self.standing[rows[fooled]] = False
        return self.standing[rows]

    def note_gradient(self, rows: Tensor, gradient: Tensor) -> None:
        """Remember the clean images at which the gradient is all zero or not finite."""
        size = gradient.abs().flatten(1).mean(dim=1)
        self.without_gradient[rows] = ~(size.isfinite() & (size > 0)).cpu()

    def offer(self, examples: Tensor) -> None:
        """Try images that something else found."""
        for rows in self.batches(self.rows()):
            points = examples[rows].to(self.model.device)
            self.record(rows, points, self.model.scores(points))

    def finish(self, stage: str) -> None:
        """Check the stage's examples afresh. An image whose example fails stands again."""
        for rows in self.batches((~self.standing & ~self._confirmed).nonzero().squeeze(1)):
            clean, points = self.model.images(rows), self.worst[rows].to(self.model.device)
            Threat(self.norm, self.eps).check(points, clean, stage)
            self.predictions[rows] = self.model.scores(points).argmax(dim=1).cpu()
            fooled = self.predictions[rows] != self.model.y[rows]
            self._confirmed[rows[fooled]] = True
            self.broken_by[stage] = self.broken_by.get(stage, 0) + int(fooled.sum())
            failed = rows[~fooled]
            self.standing[failed] = True
            self.worst[failed] = self.model.x[failed]
            self.margin[failed] = self.model.margin[failed]
        self.left_after[stage] = int(self.standing.sum())
