"""The audit's gradient attacks at a fixed budget."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gccs_plugin.torch_guards.devices import rows_of, sent

from .aim import Aim
from .gradient_source import Ascent, GradientSource
from .model import ModelUnderAttack
from .schedule import Start, StepSchedule
from .search import Search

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


def survivors_of_stock_pgd(search: Search, rows: Tensor, least: float) -> int:
    """Count the images that withstand PGD as libraries run it, on cross-entropy with fixed steps.

    It stops and returns zero as soon as no more than `least` images are left.
    """
    model, left = search.model, len(rows)
    for pool in model.pools(rows):
        ball, labels = search.ball(pool), model.y[pool]
        ascent = Ascent(ball, ball.random_point())
        for _ in range(_LIBRARY_STEPS):
            one_batch = partial(_cross_entropy_gradient, model, ascent.points, labels)
            batches = model.batch.map(one_batch, len(labels))
            gradient, predictions = map(torch.cat, zip(*batches, strict=True))
            is_correct = predictions.cpu() == labels
            left -= int((~is_correct).sum())
            if left <= least:
                return 0
            ascent.step(gradient, _LIBRARY_STEP_SIZE * search.eps, is_correct)
            if not len(labels := labels[is_correct]):
                break
        else:
            left -= int((model.predict(ascent.points) != labels).sum())
    return left if left > least else 0


def _cross_entropy_gradient(
    model: ModelUnderAttack, points: Tensor, labels: Tensor, rows: slice
) -> tuple[Tensor, Tensor]:
    """Return the gradient and the predictions. As in a library, probabilities count as logits."""
    batch = points[rows].requires_grad_()
    z = model.network(model.shortcuts.exact.laid_out(batch))
    loss = cross_entropy(z, sent(labels[rows], z.device), reduction="sum")
    return torch.autograd.grad(loss, batch)[0].contiguous(), z.argmax(dim=1)
