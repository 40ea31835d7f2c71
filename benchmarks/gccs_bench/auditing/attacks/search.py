"""The state of one audit: which images are still robust, and the worst point found for each."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gccs_adapters.attacks import Threat
from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.devices import rows_of, sent

from .model import ModelUnderAttack

# Attacks step this many batches together, so that those left still fill one as images fall.
POOLED_BATCHES = 4


def best_of_each(rows: Tensor, chosen: Tensor, score: Tensor) -> Tensor:
    """An image may be in a batch once for each competing class: take its best place alone."""
    order = chosen[score[chosen].argsort(stable=True)].tolist()
    return torch.tensor([*dict(zip(rows[order].tolist(), order, strict=True)).values()])


class Search:
    """Holds one image and a few numbers for each image. Attacks see a pool at a time."""

    SAVED = (
        *("still_robust", "worst", "margin", "predictions", "without_gradient"),
        *("left_after", "broken_by", "_confirmed"),
    )

    still_robust: Tensor
    worst: Tensor
    margin: Tensor
    predictions: Tensor

    def __init__(
        self, model: ModelUnderAttack, eps: float, norm: Norm, smaller: "Search | None" = None
    ) -> None:
        """What a search with a `smaller` eps broke stays broken, and is not attacked again."""
        self.model, self.eps, self.norm = model, eps, norm
        self.attacked = smaller.still_robust if smaller else model.is_open
        self.still_robust = self.attacked.clone()
        self.worst = (smaller.worst if smaller else model.x).clone()
        self.margin = (smaller.margin if smaller else model.margin).clone()
        self.predictions = (smaller.predictions if smaller else model.predictions).clone()
        self.without_gradient = torch.zeros_like(self.still_robust)
        self.left_after: dict[str, float] = {}
        self.broken_by: dict[str, int] = {}
        self._confirmed = ~self.still_robust

    @property
    def adversarial(self) -> Tensor:
        return self.worst

    def rows(self) -> Tensor:
        return self.still_robust.nonzero().squeeze(1)

    @property
    def survived(self) -> Tensor:
        return self.still_robust | self.model.is_exempt

    @property
    def pool_size(self) -> int:
        return POOLED_BATCHES * self.model.batch_size

    def pools(self, rows: Tensor) -> Iterator[Tensor]:
        return iter(rows.split(self.pool_size) if len(rows) else ())

    def on_device(self, images: Tensor, rows: Tensor) -> Tensor:
        return sent(rows_of(images, rows), self.model.device)

    def ball(self, rows: Tensor) -> Ball:
        return Ball(self.model.images(rows), self.eps, self.norm)

    def record(self, rows: Tensor, points: Tensor, z: Tensor) -> Tensor:
        """Keep the points that are worse than any before; return which rows are still robust."""
        aim = self.model.aim[rows]
        fooled, margin = aim.is_met(z.argmax(dim=1)), aim.margins(z)
        score = margin.masked_fill(fooled, torch.inf)
        chosen = (self.still_robust[rows] & (score > self.margin[rows])).nonzero().squeeze(1)
        if len(chosen):
            best = best_of_each(rows, chosen, score)
            self.keep(rows[best], rows_of(points, best))
            self.margin[rows[best]] = margin[best]
        self.still_robust[rows[fooled]] = False
        return self.still_robust[rows]

    def keep(self, rows: Tensor, points: Tensor) -> None:
        self.worst.index_copy_(0, sent(rows, self.worst.device), sent(points, self.worst.device))

    def note_gradient(self, rows: Tensor, gradient: Tensor) -> None:
        """Remember the clean images at which the gradient is all zero or not finite."""
        size = gradient.abs().flatten(1).mean(dim=1)
        self.without_gradient[rows] = ~(size.isfinite() & (size > 0)).cpu()

    def offer(self, examples: Tensor, among: Tensor | bool = True) -> None:
        """Try images that something else found."""
        for rows in self.pools((self.still_robust & among).nonzero().squeeze(1)):
            points = self.on_device(examples, rows)
            self.record(rows, points, self.model.scores(points))

    def finish(self, stage: str) -> None:
        """Check the stage's examples afresh. An image whose example fails counts as robust."""
        for rows in self.pools((~self.still_robust & ~self._confirmed).nonzero().squeeze(1)):
            clean, points = self.model.images(rows), self.on_device(self.worst, rows)
            Threat(self.norm, self.eps).check(points, clean, stage)
            self.predictions[rows] = self.model.predict(points)
            fooled = self.model.aim[rows].is_met(self.predictions[rows])
            self._confirmed[rows[fooled]] = True
            self.broken_by[stage] = self.broken_by.get(stage, 0) + int(fooled.sum())
            failed = rows[~fooled]
            self.still_robust[failed] = True
            self.keep(failed, rows_of(self.model.x, failed))
            self.margin[failed] = self.model.margin[failed]
        self.left_after[stage] = int(self.survived.sum())
