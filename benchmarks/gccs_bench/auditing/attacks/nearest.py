"""The state of a search for smallest perturbations: each image's nearest adversarial example."""

from functools import cached_property

import torch
from torch import Tensor

from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.devices import rows_of, sent

from .model import ModelUnderAttack
from .search import best_of_each, copy_rows
from .tf32 import tf32_error

# An example must win by this share of the outputs' size, or another batch could round it back.
_LEAST_CLEARANCE = 1e-5
# Each bisection costs a pass, and this many find the boundary to within 0.05%.
_BISECTIONS = 10


class NearestExamples:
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
    return sent(values, like.device).view(-1, 1, 1, 1)
