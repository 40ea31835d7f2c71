"""The audit's gradient attacks at a fixed budget, and the gradients that they follow."""

from dataclasses import dataclass, replace

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gccs_adapters.gradients import gradient_of
from gccs_adapters.guard import seeded
from gccs_plugin._support.devices import rows_of
from gccs_plugin.adversarial.ascent import running_mean
from gccs_plugin.adversarial.norms import Ball, Linf, Norm

from .model import Aim, ModelUnderAttack, Network, Shortcuts, checked
from .paths import Path
from .schedule import Start, StepSchedule
from .search import Search, per_image
from .smoothing import NO_SMOOTHING, Smoothing

# The smoothing is measured on this many images, which cost 12 passes each.
_SMOOTHING_IMAGES = 8
# A plain attack may hardly move the later layers, so it only guides a second, smoothed one.
_SMOOTHING_RUNS = (StepSchedule(1, first_step=0.5), StepSchedule(3, width=1))
# More momentum averages a noisy gradient better, but follows its changes more slowly.
_NOISY_MOMENTUM = 0.8


class Ascent:
    """Takes steps of PGD (Madry et al. 2018) with momentum (Dong et al. 2018).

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
    """Computes the margin's gradient, which is the model's own unless a field says otherwise.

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
        """Return a copy whose smoothing suits attacks of this size, measured on a few images."""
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
    """Return the model's own gradient, averaged over several calls if the model is random."""
    return GradientSource(model, draws=model.draws)


# These are the usual settings of PGD in papers. The step size is in units of eps.
_LIBRARY_STEPS, _LIBRARY_STEP_SIZE = 20, 0.25


def ascend_margin(
    search: Search,
    rows: Tensor,
    schedule: StepSchedule,
    source: GradientSource,
    aim: Aim | None = None,
    start: Start = "clean",
) -> Tensor:
    """Attack each of `rows` with one run of PGD, and return the highest margin that it reached.

    The nearest relative is the MultiTargeted attack (Gowal et al. 2019): `rows` may name an image
    once for each wrong class in `aim`. Here the step size decays, the gradient may be smoothed,
    and all of an image's runs end as soon as one of them fools the model.
    """
    aim = search.model.aim[rows] if aim is None else aim
    reached, waiting = torch.full((len(rows),), -torch.inf), torch.arange(len(rows))
    while len(waiting := waiting[search.still_robust[rows[waiting]]]):
        pool, waiting = waiting[: search.model.pool_size], waiting[search.model.pool_size :]
        reached[pool] = _ascend_together(search, rows[pool], schedule, source, aim[pool], start)
    return reached


def _ascend_together(
    search: Search,
    rows: Tensor,
    schedule: StepSchedule,
    source: GradientSource,
    aim: Aim,
    start: Start,
) -> Tensor:
    model, ball = search.model, search.ball(rows)
    if start == "best":
        first = model.on_device(search.adversarial, rows)
    else:
        first = ball.random_point() if start == "random" else ball.centre
    ascent = Ascent(ball, first, source.momentum(schedule))
    reached, running = torch.full((len(rows),), -torch.inf), torch.arange(len(rows))
    successes: list[tuple[Tensor, Tensor]] = []  # Each holds rows, and the points that fooled.

    for step, (size, width) in enumerate(schedule.course(search.eps)):
        gradient, z = source.gradient(ascent.points, aim, width)
        if step == 0 and start == "clean" and source.is_own:
            search.note_gradient(rows, gradient)
        if source.is_exact or source.surrogate is not None:
            reached[running] = reached[running].maximum(aim.margins(z))
        if not source.is_own:
            z = model.scores(ascent.points)
        fooled, going = aim.is_met(z.argmax(dim=1)), None
        if source.shortcuts.bf16_error:
            fooled &= aim.towards(None).margins(z) > source.shortcuts.bf16_error
        if fooled.any():
            successes.append((rows[fooled], rows_of(ascent.points, fooled)))
            reached[running[fooled]] = 0
            going = ~torch.isin(rows, rows[fooled])
            rows, aim, running = rows[going], aim[going], running[going]
        ascent.step(gradient, size, going)
        if not len(rows):
            break

    # One exact call judges the ends of all the runs.
    ended, points = map(torch.cat, zip((rows, ascent.points), *successes, strict=True))
    search.record(ended, points, z := model.scores(points))
    if source.surrogate is None:
        reached[running] = reached[running].maximum(aim.margins(z[: len(rows)]))
    return reached


class _CrossEntropy(Aim):
    """Raises cross-entropy in place of the margin, so its gradient can underflow."""

    def margins(self, z: Tensor) -> Tensor:
        return cross_entropy(z, self.classes, reduction="none")


def survivors_of_stock_pgd(search: Search, rows: Tensor, least: float) -> int:
    """Count the images that withstand PGD as libraries run it, on cross-entropy with fixed steps.

    It stops and returns zero as soon as no more than `least` images are left.
    """
    model, left = search.model, len(rows)
    # As in a library, probabilities count as logits.
    source = GradientSource(model, lambda x: model.network(model.shortcuts.exact.laid_out(x)))
    for pool in model.pools(rows):
        ball, labels = search.ball(pool), model.y[pool]
        ascent = Ascent(ball, ball.random_point())
        for _ in range(_LIBRARY_STEPS):
            gradient, z = source.gradient(ascent.points, _CrossEntropy(labels))
            is_correct = z.argmax(dim=1) == labels
            left -= int((~is_correct).sum())
            if left <= least:
                return 0
            ascent.step(gradient, _LIBRARY_STEP_SIZE * search.eps, is_correct)
            if not len(labels := labels[is_correct]):
                break
        else:
            left -= int((model.predict(ascent.points) != labels).sum())
    return left if left > least else 0


# Each round costs three passes and a linear program, and brings the mixture nearer the optimum.
_ROUNDS = 30
# A step of this many eps ends in a corner of the ball.
_ACROSS = 1e3
# The program has a constraint for this many classes. More would slow it, and seldom bind.
_MOST_RIVALS = 50
# Each image keeps a point from every round, so this number of images bounds the memory.
MIXED_AT_ONCE = 32


def mix_best_points(search: Search, source: GradientSource) -> None:
    """Run `best_mixture` from each robust image's best point, and record the results."""
    for rows in search.rows().split(MIXED_AT_ONCE) if search.still_robust.any() else ():
        start, aim = search.model.on_device(search.adversarial, rows), search.model.aim[rows]
        points = best_mixture(source, search.ball(rows), start, aim)
        search.record(rows, points, search.model.scores(points))


def best_mixture(source: GradientSource, ball: Ball, start: Tensor, aim: Aim) -> Tensor:
    """Return the convex combinations of points that do best in a targeted attack.

    Gradient ascent zigzags between the classes that rival the target. Here a small linear program
    mixes the points so far, and its dual weights for the rivals choose the next corner of the ball.
    An image is dropped once its attack succeeds, or once the dual bound rules success out.

    This is Dantzig and Wolfe's (1960) column generation, so on a linear model it ends at the
    optimum. The nearest attack is the Frank-Wolfe attack (Chen et al. 2020), which mixes in one
    corner at a time with fixed steps.
    """
    model, places = source.model, torch.arange(len(start))
    if ball.norm.is_whole:  # A mixture of its points lies outside the ball.
        return start
    best, points, leads = start.clone(), [start], [_leads(model.scores(start), aim)]
    for _ in range(_ROUNDS):
        shares, dual_weights, reached = _solved(
            torch.stack([lead[places] for lead in leads], dim=1)
        )
        mixed = torch.zeros_like(rows_of(start, places))
        for share, earlier in zip(shares.T, points, strict=True):
            mixed.addcmul_(per_image(share, start), rows_of(earlier, places))
        mixed = ball[places].project(mixed)
        best.index_copy_(0, places.to(best.device), mixed)
        gradient = source.gradient(mixed, replace(aim[places], dual_weights=dual_weights))[0]
        corner = ball.norm.step(ball[places], mixed, gradient, _ACROSS * ball[places].eps)
        points.append(start.index_copy(0, places.to(start.device), corner))
        leads.append(leads[0].index_copy(0, places, _leads(model.scores(corner), aim[places])))
        bound = (dual_weights * leads[-1][places].nan_to_num(posinf=0)).sum(dim=1)
        # Half of the bound is enough to be clear of rounding.
        if not len(places := places[(bound > 0) & (reached < bound / 2)]):
            break
    return best


def _leads(z: Tensor, aim: Aim) -> Tensor:
    """Return the target's lead over each class, which is infinite over itself."""
    targets = aim.classes[:, None]
    return (z.gather(1, targets) - z).scatter(1, targets, torch.inf)


def _solved(leads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each image's mixture with the highest least lead, its dual weights, and that lead."""
    count, points, classes = leads.shape
    shares, dual_weights = torch.eye(1, points).repeat(count, 1), torch.zeros(count, classes)
    reached = leads[:, 0].amin(dim=1)
    for image, table in enumerate(leads):
        rivals = table.amin(dim=0).topk(min(_MOST_RIVALS, classes - 1), largest=False).indices
        scale = float(table[:, rivals].abs().max()) or 1
        solved = scipy.optimize.linprog(
            np.r_[np.zeros(points), -1],
            np.c_[-table[:, rivals].T.double().numpy() / scale, np.ones(len(rivals))],
            np.zeros(len(rivals)),
            [np.r_[np.ones(points), 0]],
            [1],
            bounds=[(0, 1)] * points + [(None, None)],
        )
        if solved.success:
            shares[image], reached[image] = torch.tensor(solved.x[:-1]), -solved.fun * scale
            dual_weights[image, rivals] = -torch.tensor(solved.ineqlin.marginals).to(dual_weights)
    return shares, dual_weights, reached
