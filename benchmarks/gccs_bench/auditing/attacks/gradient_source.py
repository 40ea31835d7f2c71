"""Where an attack's gradients come from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.ascent import ascend
from gccs_plugin.threat_models.norms import Ball, Linf, Norm

from .aim import Aim
from .model import ModelUnderAttack, checked
from .schedule import StepSchedule
from .smoothing import Network, Smoothing

_PROBES = 12
_NOISY_MOMENTUM = 0.8
_MEASURING = (StepSchedule(1, first_step=0.5), StepSchedule(3, width=1))


@dataclass(frozen=True)
class GradientSource:
    """The model's own plain gradient, unless a field says otherwise."""

    model: ModelUnderAttack
    stand_in: Network | None = None
    smoothing: Smoothing | None = None
    draws: int = 1
    blur: float = 0.0  # Each draw moves each value at random, by up to this much.

    @property
    def network(self) -> Network:
        return self.stand_in or self.model.logits

    def momentum(self, schedule: StepSchedule) -> float:
        """Noisy gradients are averaged over the steps too, as are those of a target's rivals."""
        is_noisy = self.draws > 1 or self.model.aim.is_targeted
        return 1 - (1 - schedule.momentum) * (1 - _NOISY_MOMENTUM * is_noisy)

    def smoothed_for(self, norm: Norm, eps: float) -> "GradientSource":
        """With the distances that a short attack moves a few images.

        A plain attack may hardly reach the later layers, so its distances only guide a second.
        """
        if not self.model.is_open.any():
            return self
        with seeded(0, self.model.device):  # The same whenever it is first needed.
            return self.model.within_memory(lambda: self._measured(norm, eps))

    def _measured(self, norm: Norm, eps: float) -> "GradientSource":
        rows = self.model.is_open.nonzero().squeeze(1)[: min(_PROBES, self.model.batch_size)]
        ball = Ball(self.model.images(rows), eps, norm)
        source, points = self, ball.random_point()
        for schedule in _MEASURING:
            points = source.climb(ball, points, self.model.aim[rows], schedule)
            source = replace(self, smoothing=Smoothing(self.network, ball.centre, points))
        return source

    def climb(self, ball: Ball, start: Tensor, aim: Aim, schedule: StepSchedule) -> Tensor:
        """Raise the margins to the end of the course, whether or not the model is fooled."""
        widths = schedule.widths()

        def slope(points: Tensor) -> tuple[Tensor, None]:
            return self._in_batches(points, aim, next(widths))[0], None

        return ascend(ball, start, schedule.sizes(ball.largest_eps), slope, self.momentum(schedule))

    def slope(self, points: Tensor, aim: Aim, width: float) -> tuple[Tensor, Tensor]:
        """The margins' gradient, and the model's true outputs."""
        gradient, z = self._in_batches(points, aim, width)
        is_exact = self.stand_in is None and self.draws == 1
        return gradient, checked(z) if is_exact else self.model.scores(points)

    def _in_batches(self, points: Tensor, aim: Aim, width: float) -> tuple[Tensor, Tensor]:
        aim = aim.on(points.device)

        def draw(rows: slice) -> tuple[Tensor, Tensor]:
            near = points[rows]
            if self.blur:
                near = (near + Linf().noise(near, self.blur)).clamp_(0, 1)
            z = self._outputs(near := near.detach().requires_grad_(), width)
            return torch.autograd.grad(aim[rows].margins(z).sum(), near)[0], z.detach()

        def summed(rows: slice) -> tuple[Tensor, Tensor]:
            gradient, z = draw(rows)
            for _ in range(self.draws - 1):  # In turn, so that memory stays that of one.
                gradient = gradient.nan_to_num(0, 0, 0) + draw(rows)[0].nan_to_num(0, 0, 0)
            return gradient, z

        gradients, outputs = zip(*self.model.in_batches(summed, len(points)), strict=True)
        return torch.cat(gradients), torch.cat(outputs)

    def _outputs(self, points: Tensor, width: float) -> Tensor:
        if self.smoothing is None:
            return self.network(points)
        return self.smoothing.run(self.network, points, width)
