"""The state of one audit: which images still stand, and the worst point found for each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gccs_adapters._checks import check_within_budget

from ._ball import Ball
from ._subject import Subject, margins


class Search:
    """Holds one image and a few numbers for each image. Attacks see a batch at a time."""

    standing: Tensor
    worst: Tensor
    margin: Tensor

    def __init__(
        self, subject: Subject, eps: float, norm: str, smaller: "Search | None" = None
    ) -> None:
        """What a search with a `smaller` eps broke stays broken, and is not attacked again."""
        self.subject, self.eps, self.norm = subject, eps, norm
        self.attacked = smaller.standing if smaller else subject.correct
        self.standing = self.attacked.clone()
        self.worst = (smaller.worst if smaller else subject.x).clone()
        self.margin = (smaller.margin if smaller else subject.margin).clone()
        self.without_gradient = torch.zeros_like(self.standing)
        self.accuracy_after: dict[str, float] = {}
        self.broken_by: dict[str, int] = {}
        self._confirmed = ~self.standing

    def rows(self) -> Tensor:
        return self.standing.nonzero().squeeze(1)

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        return iter(rows.split(self.subject.batch_size) if len(rows) else ())

    def ball(self, rows: Tensor) -> Ball:
        return Ball(self.subject.images(rows), self.eps, self.norm)

    def record(self, rows: Tensor, points: Tensor, z: Tensor) -> Tensor:
        """Keep the points that are worse than any before; return which rows still stand."""
        labels = self.subject.y[rows].to(z.device)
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

    def offer(self, examples: Tensor) -> None:
        """Try images that something else found."""
        for rows in self.batches(self.rows()):
            points = examples[rows].to(self.subject.device)
            self.record(rows, points, self.subject.scores(points))

    def finish(self, stage: str) -> None:
        """Check the stage's examples afresh. An image whose example fails stands again."""
        for rows in self.batches((~self.standing & ~self._confirmed).nonzero().squeeze(1)):
            clean, points = self.subject.images(rows), self.worst[rows].to(self.subject.device)
            check_within_budget(points, clean, self.norm, self.eps, stage)
            fooled = self.subject.scores(points).argmax(dim=1).cpu() != self.subject.y[rows]
            self._confirmed[rows[fooled]] = True
            self.broken_by[stage] = self.broken_by.get(stage, 0) + int(fooled.sum())
            failed = rows[~fooled]
            self.standing[failed] = True
            self.worst[failed] = self.subject.x[failed]
            self.margin[failed] = self.subject.margin[failed]
        self.accuracy_after[stage] = int(self.standing.sum()) / len(self.standing)
