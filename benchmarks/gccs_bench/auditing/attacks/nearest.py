"""For each image, the nearest example that has been found."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.devices import rows_of, sent

from .model import ModelUnderAttack
from .search import POOLED_BATCHES, best_of_each
from .tf32 import tf32_error

# An example must win by this share of the outputs' size, or another batch could round it back.
_LEAST_CLEARANCE = 1e-5
_BISECTIONS = 10


class NearestExamples:
    SAVED = ("points", "distances", "predictions")

    def __init__(self, model: ModelUnderAttack, norm: Norm) -> None:
        self.model, self.norm = model, norm
        self.points, self.predictions = model.x.clone(), model.predictions.clone()
        self.distances = torch.where(model.is_open | model.is_exempt, torch.inf, 0.0)

    @cached_property
    def clearance(self) -> float:
        """Enough for a GPU too, which by default rounds a convolution's operands to TF32."""
        return _LEAST_CLEARANCE + tf32_error(self.model)

    def rows(self) -> Tensor:
        """The images whose distance may yet fall."""
        return (self.model.is_open & (self.distances > self.norm.is_whole)).nonzero().squeeze(1)

    def pools(self, rows: Tensor) -> Iterator[Tensor]:
        return iter(rows.split(POOLED_BATCHES * self.model.batch_size) if len(rows) else ())

    def on_device(self, rows: Tensor) -> Tensor:
        return sent(rows_of(self.points, rows), self.model.device)

    def least_margins(self, z: Tensor) -> Tensor:
        return self.clearance * z.abs().amax(dim=1)

    def record(
        self, rows: Tensor, clean: Tensor, points: Tensor, z: Tensor, is_clear: bool = False
    ) -> Tensor:
        """Keep the examples that are nearer than any before; return which points are examples."""
        wins = self.model.aim[rows].margins(z) > (0 if is_clear else self.least_margins(z))
        if not wins.any():
            return wins
        sizes = self.norm.size(points - clean).flatten().cpu()
        if len(nearer := (wins & (sizes < self.distances[rows])).nonzero().squeeze(1)):
            best = best_of_each(rows, nearer, -sizes)
            self._keep(rows[best], rows_of(points, best))
            self.distances[rows[best]], self.predictions[rows[best]] = (
                sizes[best],
                z[best].argmax(1),
            )
        return wins

    def offer(self, examples: Tensor, among: Tensor) -> None:
        """Take any example that something else found, so that the two never disagree."""
        for rows in self.pools((among & self.model.is_open).nonzero().squeeze(1)):
            points = sent(rows_of(examples, rows), self.model.device)
            z = self.model.scores(points)
            self.record(rows, self.model.images(rows), points, z, is_clear=True)

    def tighten(self) -> None:
        """Move each example towards its image, as far as it stays one."""
        rows = self.rows()
        for pool in self.pools(rows[self.distances[rows].isfinite()]):
            clean, start, far = self.model.images(pool), self.on_device(pool), self.distances[pool]
            low, high = torch.zeros_like(far), torch.ones_like(far)
            for _ in range(_BISECTIONS):
                # The boundary is usually near the example, so the middle leans that way.
                middle = low.lerp(high, torch.where(high == 1, 0.8, 0.5))
                eps, share = (per_image(one, clean) for one in (middle * far, middle))
                points = self.norm.rescaled(Ball(clean, eps, self.norm), start, share)
                wins = self.record(pool, clean, points, self.model.scores(points))
                low, high = low.where(wins, middle), middle.where(wins, high)

    def confirm(self) -> None:
        """Check every example afresh. An image whose example fails has no distance."""
        found = self.model.is_open & self.distances.isfinite()
        for rows in self.pools(found.nonzero().squeeze(1)):
            self.predictions[rows] = self.model.predict(self.on_device(rows))
            failed = rows[~self.model.aim[rows].is_met(self.predictions[rows])]
            self._keep(failed, rows_of(self.model.x, failed))
            self.distances[failed] = torch.inf
            self.predictions[failed] = self.model.predictions[failed]

    def _keep(self, rows: Tensor, points: Tensor) -> None:
        device = self.points.device
        self.points.index_copy_(0, sent(rows, device), sent(points, device))


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """On the images' device, in a shape that broadcasts against them."""
    return sent(values, like.device).view(-1, 1, 1, 1)
