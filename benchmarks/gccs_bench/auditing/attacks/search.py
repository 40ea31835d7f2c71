"""The state of an audit at one budget: the images that are still robust, and their best attacks."""

import torch
from torch import Tensor

from gccs_adapters.attacks import Threat
from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.devices import rows_of, sent

from .model import ModelUnderAttack


def best_of_each(rows: Tensor, chosen: Tensor, score: Tensor) -> Tensor:
    """Return the chosen position with the highest score for each image, which `rows` may repeat."""
    order = chosen[score[chosen].argsort(stable=True)].tolist()
    return torch.tensor([*dict(zip(rows[order].tolist(), order, strict=True)).values()])


def copy_rows(images: Tensor, rows: Tensor, points: Tensor) -> None:
    """Write `points` into these rows of `images`, on whichever device those are."""
    images.index_copy_(0, sent(rows, images.device), sent(points, images.device))


class Search:
    """The best that the attacks have found for each image, within one budget.

    Examples from the search at a `smaller` budget count here too, and their images are skipped.

    Attributes:
        adversarial: Each image's adversarial example, or else the point with the highest margin.
        without_gradient: Whether the gradient at each clean image is zero or not finite.
        left_after: The number of robust images after each stage.
        broken_by: The number of successful attacks in each stage.
    """

    SAVED = (
        *("still_robust", "adversarial", "margin", "predictions", "without_gradient"),
        *("left_after", "broken_by", "_confirmed"),
    )

    still_robust: Tensor
    adversarial: Tensor
    margin: Tensor
    predictions: Tensor

    def __init__(
        self, model: ModelUnderAttack, eps: float, norm: Norm, smaller: "Search | None" = None
    ) -> None:
        self.model, self.eps, self.norm, self.smaller = model, eps, norm, smaller
        self.still_robust = self.attacked.clone()
        self.adversarial = (smaller.adversarial if smaller else model.x).clone()
        self.margin = (smaller.margin if smaller else model.margin).clone()
        self.predictions = (smaller.predictions if smaller else model.predictions).clone()
        self.without_gradient = torch.zeros_like(self.still_robust)
        self.left_after: dict[str, float] = {}
        self.broken_by: dict[str, int] = {}
        self._confirmed = ~self.still_robust

    @property
    def attacked(self) -> Tensor:
        """Whether each image needed an attack at this budget."""
        return self.smaller.still_robust if self.smaller else self.model.is_open

    @property
    def survived(self) -> Tensor:
        return self.still_robust | self.model.is_exempt

    def rows(self) -> Tensor:
        return self.still_robust.nonzero().squeeze(1)

    def ball(self, rows: Tensor) -> Ball:
        return Ball(self.model.images(rows), self.eps, self.norm)

    def record(self, rows: Tensor, points: Tensor, z: Tensor) -> Tensor:
        """Keep the points that beat all earlier ones, and return which rows are still robust."""
        aim = self.model.aim[rows]
        fooled, margin = aim.is_met(z.argmax(dim=1)), aim.margins(z)
        score = margin.masked_fill(fooled, torch.inf)
        chosen = (self.still_robust[rows] & (score > self.margin[rows])).nonzero().squeeze(1)
        if len(chosen):
            best = best_of_each(rows, chosen, score)
            copy_rows(self.adversarial, rows[best], rows_of(points, best))
            self.margin[rows[best]] = margin[best]
        self.still_robust[rows[fooled]] = False
        return self.still_robust[rows]

    def note_gradient(self, rows: Tensor, gradient: Tensor) -> None:
        """Remember the clean images at which the gradient is all zero or not finite."""
        size = gradient.abs().flatten(1).mean(dim=1)
        self.without_gradient[rows] = ~(size.isfinite() & (size > 0)).cpu()

    def offer(self, examples: Tensor, among: Tensor | None = None) -> None:
        """Try examples that something else found, for all images or for those in a mask."""
        wanted = self.still_robust if among is None else self.still_robust & among
        for rows in self.model.pools(wanted.nonzero().squeeze(1)):
            points = self.model.on_device(examples, rows)
            self.record(rows, points, self.model.scores(points))

    def catch_up(self) -> None:
        """Take the examples that the search at the smaller budget has found since this began."""
        if self.smaller is None:
            return
        spared = int((self.still_robust & ~self.attacked).sum())
        self.left_after = {stage: left - spared for stage, left in self.left_after.items()}
        for rows in self.model.pools((self.model.is_open & ~self.attacked).nonzero().squeeze(1)):
            copy_rows(self.adversarial, rows, rows_of(self.smaller.adversarial, rows))
            self.predictions[rows] = self.smaller.predictions[rows]
        self.still_robust &= self.attacked
        self.without_gradient &= self.attacked
        self._confirmed |= ~self.attacked

    def finish(self, stage: str, reported_as: str | None = None) -> None:
        """Check the stage's examples afresh. An image whose example fails counts as robust."""
        model = self.model
        for rows in model.pools((~self.still_robust & ~self._confirmed).nonzero().squeeze(1)):
            points = model.on_device(self.adversarial, rows)
            Threat(self.norm, self.eps).check(points, model.images(rows), stage)
            self.predictions[rows] = model.predict(points)
            fooled = model.aim[rows].is_met(self.predictions[rows])
            self._confirmed[rows[fooled]] = True
            self.broken_by[stage] = self.broken_by.get(stage, 0) + int(fooled.sum())
            failed = rows[~fooled]
            self.still_robust[failed] = True
            copy_rows(self.adversarial, failed, rows_of(model.x, failed))
            self.margin[failed] = model.margin[failed]
        self.left_after[reported_as or stage] = int(self.survived.sum())
