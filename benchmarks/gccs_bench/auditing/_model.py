"""The model under audit, and what it does on the clean images."""

import torch
from torch import Tensor

from gccs_adapters.checks import check_finite, checked_images, checked_labels
from gccs_adapters.guard import Guarded
from gccs_plugin.common.gradients import gradient_failure
from gccs_plugin.common.margins import rival_outputs
from gccs_plugin.common.modules import placement

from ._schedule import SCHEDULE

_SUM_TOLERANCE = 1e-3
_LEAST_FOR_RANGE = 8


class ModelUnderAttack:
    """Images stay where the caller has them; everything small is on the CPU."""

    def __init__(self, network: Guarded, x: Tensor, y: Tensor, batch_size: int) -> None:
        self.network, self.batch_size = network, batch_size
        self.device = placement(network)[0]
        self.x = checked_images(x)
        first = self.x[:batch_size].to(self.device)
        self.gives_probabilities = False
        z = self.scores(first)
        self.num_classes = z.shape[1]
        self.y = checked_labels(y, len(self.x), self.num_classes).cpu()
        # A smaller batch, so that dependence on the batch shows as well as randomness.
        again = self.scores(first[: max(2, len(first) // 2)])
        self.jitter = float((again - z[: len(again)]).abs().max() / z.abs().max().clamp_min(1e-30))
        self.gives_probabilities = bool(
            (z >= 0).all() and ((z.sum(dim=1) - 1).abs() < _SUM_TOLERANCE).all()
        )
        # One output, which Guarded has put beside a zero.
        lone = self.num_classes == 2 and not z[:, 0].any()
        self.gives_sigmoid = (
            lone and len(z) >= _LEAST_FOR_RANGE and bool(((z >= 0) & (z <= 1)).all())
        )
        self.gradient_failure = gradient_failure(network, first[:2])

        batches = [self._survey(rows) for rows in torch.arange(len(self.x)).split(batch_size)]
        self.predictions, self.top_gap, self.rivals, self.rival_margins = (
            torch.cat(parts) for parts in zip(*batches, strict=True)
        )
        self.correct = self.predictions == self.y
        self.margin = self.rival_margins[:, 0]

    def images(self, rows: Tensor) -> Tensor:
        return self.x[rows].to(self.device)

    def logits(self, points: Tensor) -> Tensor:
        z = self.network(points)
        check_finite(z, "an image within the budget")
        if self.gives_probabilities:
            return z.clamp_min(torch.finfo(z.dtype).tiny).log()
        return z

    @torch.no_grad()
    def scores(self, points: Tensor) -> Tensor:
        return self.logits(points)

    def _survey(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z, labels = self.scores(self.images(rows)).cpu(), self.y[rows]
        top = z.topk(2).values
        nearest = rival_outputs(z, labels).topk(min(self.num_classes - 1, SCHEDULE.most_rivals))
        gaps = nearest.values - z.gather(1, labels[:, None])
        return z.argmax(dim=1), top[:, 0] - top[:, 1], nearest.indices, gaps
