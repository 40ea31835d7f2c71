"""The gradient that an attack follows, and the steps that it takes along it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.ascent import running_mean
from gccs_plugin.threat_models.norms import Ball, Linf, Norm
from gccs_plugin.torch_guards.devices import rows_of
from gccs_plugin.torch_guards.gradients import gradient_of

from .aim import Aim
from .model import ModelUnderAttack, checked
from .paths import Path
from .schedule import StepSchedule
from .shortcuts import Network, Shortcuts
from .smoothing import NO_SMOOTHING, Smoothing

# The smoothing is measured on this many images, which cost 12 passes each.
_SMOOTHING_IMAGES = 8
# A plain attack may hardly move the later layers, so it only guides a second, smoothed one.
_SMOOTHING_RUNS = (StepSchedule(1, first_step=0.5), StepSchedule(3, width=1))
# More momentum averages a noisy gradient better, but follows its changes more slowly.
_NOISY_MOMENTUM = 0.8


class Ascent:
    """Projected gradient ascent (Madry et al. 2018) with momentum (Dong et al. 2018).

    The caller computes each gradient, and may drop images between the steps. Steps follow only
    the gradient's direction, so the scale of the logits has no effect.
    """

    def __init__(self, ball: Ball, start: Tensor, momentum: float = 0) -> None:
        self.ball, self.points = ball, start.detach()
        self.momentum = max(momentum, ball.norm.momentum)
        self.direction: Tensor | None = None

    def step(self, gradient: Tensor, size: float, going: Tensor | None = None) -> None:
        """Move the points that the mask `going` selects, and drop the others."""
        if self.momentum:
            gradient = running_mean(gradient, self.direction, self.momentum)
        if going is not None and not going.all():
            self.ball, self.points = self.ball[going], rows_of(self.points, going)
            gradient = rows_of(gradient, going)
        self.direction = gradient
        if len(self.points):
            self.points = self.ball.norm.step(self.ball, self.points, gradient, size)


@dataclass(frozen=True)
class GradientSource:
    """The gradient of the margin. It is the model's own, unless a field says otherwise.

    Attributes:
        surrogate: A network whose gradient is followed in place of the model's.
        smoothing: How far the backward pass rounds off the kinks of the activations.
        draws: The number of calls over which each gradient is averaged (EOT, Athalye et al. 2018).
        blur: Each of those calls moves each pixel at random, by up to this much.
        allows_bf16: Whether the model may run in bf16, where that gives about the same outputs.
    """

    model: ModelUnderAttack
    surrogate: Network | None = None
    smoothing: Smoothing = NO_SMOOTHING
    draws: int = 1
    blur: float = 0.0
    allows_bf16: bool = False

    @property
    def shortcuts(self) -> Shortcuts:
        return self.model.shortcuts if self.allows_bf16 else self.model.shortcuts.exact

    @property
    def is_own(self) -> bool:
        """Whether its outputs are the model's at the same points, but for rounding and noise."""
        return self.surrogate is None and not self.blur

    @property
    def is_exact(self) -> bool:
        return self.is_own and not self.model.is_random and not self.shortcuts.bf16_error

    def logits(self, points: Tensor) -> Tensor:
        if self.surrogate is not None:
            return self.surrogate(points)
        return self.model.logits(points, self.shortcuts)

    @torch.no_grad()
    def scores(self, points: Tensor) -> Tensor:
        batches = self.model.batch.map(lambda rows: self.logits(points[rows]), len(points))
        return torch.cat(batches).cpu().nan_to_num(0)

    def gradient(self, points: Tensor, aim: Aim, width: float = 0) -> tuple[Tensor, Tensor]:
        """Return the gradient of the margins, smoothed by `width`, and the logits, on the CPU."""
        gradient, z = self._gradient_on_device(points, aim, width)
        return gradient, checked(z) if self.surrogate is None else z.cpu().nan_to_num(0)

    def momentum(self, schedule: StepSchedule) -> float:
        """Return the schedule's momentum, or more if the gradient is noisy or has several goals."""
        if self.draws > 1 or self.model.aim.is_targeted or isinstance(self.surrogate, Path):
            return 1 - (1 - schedule.momentum) * (1 - _NOISY_MOMENTUM)
        return schedule.momentum

    def climb(self, ball: Ball, start: Tensor, aim: Aim, schedule: StepSchedule) -> Tensor:
        """Raise the margins to the end of the schedule, even after the model is fooled."""
        ascent = Ascent(ball, start, self.momentum(schedule))
        for size, width in schedule.course(ball.largest_eps):
            ascent.step(self._gradient_on_device(ascent.points, aim, width)[0], size)
        return ascent.points

    def smoothed_for(self, norm: Norm, eps: float, rows: Tensor | None = None) -> "GradientSource":
        """Return this source with a smoothing for attacks of this size, on `rows` or on any."""
        sample = self.model.is_open.nonzero().squeeze(1) if rows is None else rows
        if not len(sample):
            return self
        with seeded(0, self.model.device):  # The result is the same whenever it is first needed.
            return self.model.batch.retry(lambda: self._with_measured_smoothing(norm, eps, sample))

    def _with_measured_smoothing(self, norm: Norm, eps: float, rows: Tensor) -> "GradientSource":
        model = self.model
        rows = rows[: min(_SMOOTHING_IMAGES, model.batch_size)]
        ball = Ball(model.images(rows), eps, norm)
        source, points = self, ball.random_point()
        for schedule in _SMOOTHING_RUNS:
            points = source.climb(ball, points, model.aim[rows], schedule)
            source = replace(self, smoothing=Smoothing.between(self.logits, ball.centre, points))
        return source

    def _gradient_on_device(self, points: Tensor, aim: Aim, width: float) -> tuple[Tensor, Tensor]:
        aim = aim.on(points.device)

        def averaged(rows: slice) -> tuple[Tensor, Tensor]:
            gradient, z = self._draw(points[rows], aim[rows], width)
            for _ in range(self.draws - 1):  # They run in turn, so that memory stays that of one.
                next_gradient, next_z = self._draw(points[rows], aim[rows], width)
                gradient = gradient.nan_to_num(0, 0, 0) + next_gradient.nan_to_num(0, 0, 0)
                z = z + next_z
            return gradient, z / self.draws

        batches = self.model.batch.map(averaged, len(points))
        if len(batches) == 1:
            return batches[0]
        gradients, outputs = zip(*batches, strict=True)
        return torch.cat(gradients), torch.cat(outputs)

    def _draw(self, points: Tensor, aim: Aim, width: float) -> tuple[Tensor, Tensor]:
        if self.blur:
            points = (points + Linf().noise(points, self.blur)).clamp_(0, 1)
        points = points.detach().requires_grad_()
        with self.smoothing.applied(width):
            z = self.logits(points)
        differentiate = self.surrogate.gradient if isinstance(self.surrogate, Path) else gradient_of
        return differentiate(aim.margins(z), points).contiguous(), z.detach()


def own_source(model: ModelUnderAttack) -> GradientSource:
    return GradientSource(model, draws=model.draws)
