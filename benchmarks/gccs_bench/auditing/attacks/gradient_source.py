"""Where an attack's gradients come from."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.ascent import ascend
from gccs_plugin.threat_models.norms import Ball, Linf, Norm
from gccs_plugin.torch_guards.gradients import gradient_of

from .aim import Aim
from .model import ModelUnderAttack, checked
from .paths import Path
from .schedule import StepSchedule
from .shortcuts import Network
from .smoothing import Smoothing

_PROBES = 8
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
    is_rough: bool = False  # Whether the model itself may run in bf16.

    @property
    def network(self) -> Network:
        return self.stand_in or (self.model.rough_logits if self.is_rough else self.model.logits)

    @property
    def is_own(self) -> bool:
        """Whether its outputs are the model's at the very points, but for rounding and luck."""
        return self.stand_in is None and not self.blur

    @property
    def is_exact(self) -> bool:
        return self.is_own and not self.model.is_random and not self.error

    @property
    def error(self) -> float:
        return self.model.shortcuts.error if self.is_rough and self.model.shortcuts.bf16 else 0

    def momentum(self, schedule: StepSchedule) -> float:
        """Noisy gradients are averaged over the steps too, as are those with several goals."""
        is_noisy = self.draws > 1 or self.model.aim.is_targeted or isinstance(self.stand_in, Path)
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
        """The margins' gradient, and the outputs that it belongs to."""
        gradient, z = self._in_batches(points, aim, width)
        return gradient, z.cpu().nan_to_num(0) if self.stand_in else checked(z)

    def true_outputs(self, points: Tensor, z: Tensor) -> Tensor:
        """The model's, where `slope` gave `z`."""
        return z if self.is_exact else self.model.scores(points)

    @torch.no_grad()
    def outputs(self, points: Tensor) -> Tensor:
        batches = self.model.in_batches(lambda rows: self.network(points[rows]), len(points))
        return torch.cat(batches).cpu().nan_to_num(0)

    def _in_batches(self, points: Tensor, aim: Aim, width: float) -> tuple[Tensor, Tensor]:
        aim = aim.on(points.device)

        def draw(rows: slice) -> tuple[Tensor, Tensor]:
            near = points[rows]
            if self.blur:
                near = (near + Linf().noise(near, self.blur)).clamp_(0, 1)
            z = self._outputs(near := near.detach().requires_grad_(), width)
            follow = self.stand_in.steered if isinstance(self.stand_in, Path) else gradient_of
            return follow(aim[rows].margins(z), near).contiguous(), z.detach()

        def averaged(rows: slice) -> tuple[Tensor, Tensor]:
            gradient, z = draw(rows)
            for _ in range(self.draws - 1):  # In turn, so that memory stays that of one.
                next_gradient, next_z = draw(rows)
                gradient = gradient.nan_to_num(0, 0, 0) + next_gradient.nan_to_num(0, 0, 0)
                z = z + next_z
            return gradient, z / self.draws

        parts = self.model.in_batches(averaged, len(points))
        if len(parts) == 1:
            return parts[0]
        gradients, outputs = zip(*parts, strict=True)
        return torch.cat(gradients), torch.cat(outputs)

    def _outputs(self, points: Tensor, width: float) -> Tensor:
        if self.smoothing is None:
            return self.network(points)
        return self.smoothing.run(self.network, points, width)
