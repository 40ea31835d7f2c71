"""The state of the attacks: each image's best example within a budget, or its nearest one."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.checks import Threat
from gccs_plugin._support.devices import rows_of, to_device
from gccs_plugin.adversarial.norms import Ball, Norm

from .model import ModelUnderAttack, has_convolutions
from .smoothing import Call, Intercepted


def best_of_each(rows: Tensor, chosen: Tensor, score: Tensor) -> Tensor:
    """Return the chosen position with the highest score for each image, which `rows` may repeat."""
    order = chosen[score[chosen].argsort(stable=True)].tolist()
    return torch.tensor([*dict(zip(rows[order].tolist(), order, strict=True)).values()])


def copy_rows(images: Tensor, rows: Tensor, points: Tensor) -> None:
    """Write `points` into these rows of `images`, on whichever device those are."""
    images.index_copy_(0, to_device(rows, images.device), to_device(points, images.device))


class Search:
    """Holds the best point that the attacks have found for each image, within one budget.

    Examples from the search at a `smaller` budget count here too, and their images are skipped.

    Attributes:
        adversarial: Each image's adversarial example, or else the point with the highest margin.
        without_gradient: Whether the gradient at each clean image is zero or not finite.
        chances: For a random model, each example's chance of being classified correctly.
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
        self.margin = (smaller or model).margin.clone()
        self.predictions = (smaller or model).predictions.clone()
        self.chances: Tensor = (smaller or model).chances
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
        """Return the indices of the images that are still robust."""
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


# TF32's rounding error is measured on this many images, at two passes each.
_IMAGES = 16
# The bound is this multiple of the median error. A larger one makes the distances slightly longer.
_SAFETY = 3
# This error is assumed where the convolutions cannot be seen, as inside TorchScript.
_UNSEEN_ERROR = 2e-3
# TF32 has this many bits fewer than fp32.
_DROPPED_BITS = 13


def tf32_error(model: ModelUnderAttack) -> float:
    """Estimate how far TF32 rounding can move a margin, as a share of the outputs' size."""
    images = model.images(torch.arange(min(_IMAGES, len(model.x))))
    convolutions = []

    def in_tf32(call: Call) -> Any:
        """Round the input and the weights of a convolution, as a GPU may."""
        if call.name.startswith("conv") and len(call.args) >= 2:
            convolutions.append(call.name)
            call.args = [*map(_rounded, call.args[:2]), *call.args[2:]]
        return call.run()

    with Intercepted(in_tf32):
        rounded = model.scores(images)
    if not convolutions:
        return _UNSEEN_ERROR if has_convolutions(model.network) else 0.0
    change = rounded - (z := model.scores(images))
    shares = (change.amax(dim=1) - change.amin(dim=1)) / z.abs().amax(dim=1).clamp_min(1e-30)
    return _SAFETY * float(shares.median())


def _rounded(values: Tensor) -> Tensor:
    """Round to TF32. The gradient is kept, since a bypass follows it to find a label's logits."""
    if values.dtype != torch.float32:
        return values
    bits = values.view(torch.int32) + 2 ** (_DROPPED_BITS - 1)
    rounded = (bits & -(2**_DROPPED_BITS)).view(torch.float32)
    return values + (rounded - values).detach()


# An example must win by this share of the outputs' size, or another batch could round it back.
_LEAST_CLEARANCE = 1e-5
# Each bisection costs a pass, and this many find the boundary to within 0.05%.
_BISECTIONS = 10


class NearestExamples:
    """Holds the nearest adversarial example found so far for each image, and its distance."""

    SAVED = ("points", "distances", "predictions")

    def __init__(self, model: ModelUnderAttack, norm: Norm) -> None:
        self.model, self.norm = model, norm
        self.points, self.predictions = model.x.clone(), model.predictions.clone()
        self.distances = torch.where(model.is_open | model.is_exempt, torch.inf, 0.0)

    @cached_property
    def clearance(self) -> float:
        """The share of the outputs' size by which an example must win, even under a GPU's TF32."""
        return _LEAST_CLEARANCE + tf32_error(self.model)

    def rows(self) -> Tensor:
        """Return the images whose distance could still shrink."""
        smallest = 1 if self.norm.is_whole else 0
        return (self.model.is_open & (self.distances > smallest)).nonzero().squeeze(1)

    def on_device(self, rows: Tensor) -> Tensor:
        return self.model.on_device(self.points, rows)

    def least_margins(self, z: Tensor) -> Tensor:
        """Return the margin that each example needs, so that rounding cannot undo it."""
        return self.clearance * z.abs().amax(dim=1)

    def record(
        self, rows: Tensor, clean: Tensor, points: Tensor, z: Tensor, *, is_clear: bool = False
    ) -> Tensor:
        """Keep the examples that are nearer than any before; return which points are examples."""
        wins = self.model.aim[rows].margins(z) > (0 if is_clear else self.least_margins(z))
        if not wins.any():
            return wins
        sizes = self.norm.size(points - clean).flatten().cpu()
        if len(nearer := (wins & (sizes < self.distances[rows])).nonzero().squeeze(1)):
            best = best_of_each(rows, nearer, -sizes)
            copy_rows(self.points, rows[best], rows_of(points, best))
            self.distances[rows[best]] = sizes[best]
            self.predictions[rows[best]] = z[best].argmax(dim=1)
        return wins

    def offer(self, examples: Tensor, among: Tensor) -> None:
        """Take any example that something else found, so that the two never disagree."""
        for rows in self.model.pools((among & self.model.is_open).nonzero().squeeze(1)):
            points = self.model.on_device(examples, rows)
            z = self.model.scores(points)
            self.record(rows, self.model.images(rows), points, z, is_clear=True)

    def tighten(self, rows: Tensor) -> None:
        """Bisect between these examples and their images, to find the decision boundary."""
        for pool in self.model.pools(rows[self.distances[rows].isfinite()]):
            start, far = self.on_device(pool), self.distances[pool]
            low, high = torch.zeros_like(far), torch.ones_like(far)
            for _ in range(_BISECTIONS):
                # The boundary is usually near the example, so the middle leans that way.
                middle = low.lerp(high, torch.where(high == 1, 0.8, 0.5))
                wins = self._try_shortened(pool, start, far, middle)
                low, high = low.where(wins, middle), middle.where(wins, high)

    def tighten_far_examples(self, rows: Tensor) -> None:
        """Bisect only the examples that are still adversarial at half their distance."""
        for pool in self.model.pools(rows[self.distances[rows].isfinite()]):
            far = self.distances[pool]
            halved = self._try_shortened(pool, self.on_device(pool), far, torch.full_like(far, 0.5))
            self.tighten(pool[halved])

    def _try_shortened(self, rows: Tensor, points: Tensor, sizes: Tensor, shares: Tensor) -> Tensor:
        """Try these shares of the perturbations, and return which are still adversarial."""
        clean = self.model.images(rows)
        ball = Ball(clean, per_image(shares * sizes, clean), self.norm)
        points = self.norm.rescaled(ball, points, per_image(shares, clean))
        return self.record(rows, clean, points, self.model.scores(points))

    def confirm(self) -> None:
        """Check every example afresh. An image whose example fails has no distance."""
        found = self.model.is_open & self.distances.isfinite()
        for rows in self.model.pools(found.nonzero().squeeze(1)):
            self.predictions[rows] = self.model.predict(self.on_device(rows))
            failed = rows[~self.model.aim[rows].is_met(self.predictions[rows])]
            copy_rows(self.points, failed, rows_of(self.model.x, failed))
            self.distances[failed] = torch.inf
            self.predictions[failed] = self.model.predictions[failed]


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Return the values on the images' device, in a shape that broadcasts against them."""
    return to_device(values, like.device).view(-1, 1, 1, 1)
