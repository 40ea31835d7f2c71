"""The audit's gradient attacks. An image leaves a run as soon as it fools the model."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gccs_plugin.threat_models.ascent import ascend
from gccs_plugin.torch_guards.devices import sent

from .gradient_source import GradientSource
from .schedule import Start, StepSchedule
from .search import Search

_STOCK_STEPS, _STOCK_STEP = 20, 0.25


def ascend_margin(
    search: Search,
    rows: Tensor,
    schedule: StepSchedule,
    *,
    competitors: Tensor | None = None,
    start: Start = "clean",
    source: GradientSource | None = None,
) -> Tensor:
    """Raise each image's margin, towards `competitors` if given. Return the highest reached."""
    reached = torch.full((len(rows),), -torch.inf)
    model = search.model
    source = source or GradientSource(model)
    places, widths = rows[:0], schedule.widths()  # Of the pool in hand.
    at_clean_images = False
    aim = model.aim[rows].towards(competitors)

    def judge(points: Tensor, z: Tensor) -> Tensor:
        nonlocal places
        reached[places] = torch.maximum(reached[places], aim[places].margins(z))
        going = search.record(rows[places], points, z)
        places = places[going]
        return going

    def slope(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal at_clean_images
        gradient, z = source.slope(points, aim[places], next(widths))
        search.steps += len(points)
        if at_clean_images:
            search.note_gradient(rows[places], gradient)
        at_clean_images = False
        return gradient, judge(points, z)

    waiting = torch.arange(len(rows))
    while len(waiting := waiting[search.still_robust[rows[waiting]]]):
        places, waiting = waiting[: search.pool_size], waiting[search.pool_size :]
        ball, widths = search.ball(rows[places]), schedule.widths()
        at_clean_images = start == "clean" and source.stand_in is None and not source.blur
        first = ball.random_point() if start == "random" else ball.centre
        first = search.on_device(search.worst, rows[places]) if start == "worst" else first
        last = ascend(ball, first, schedule.sizes(search.eps), slope, source.momentum(schedule))
        if len(last):
            judge(last, model.scores(last))
    return reached


def survivors_of_stock_pgd(search: Search, rows: Tensor) -> int:
    """How many of these images withstand PGD as toolkits run it: on cross-entropy, fixed steps."""
    model, labels = search.model, rows[:0]

    def slope(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal labels

        def batch(part: slice) -> tuple[Tensor, Tensor]:
            z = model.network(near := points[part].requires_grad_())
            loss = cross_entropy(z, sent(labels[part], z.device), reduction="sum")
            return torch.autograd.grad(loss, near)[0], z.argmax(dim=1)

        parts = zip(*model.in_batches(batch, len(points)), strict=True)
        gradient, predictions = map(torch.cat, parts)
        going = predictions.cpu() == labels
        labels = labels[going]
        return gradient, going

    survivors = 0
    for pool in search.pools(rows):
        ball, labels = search.ball(pool), model.y[pool]
        last = ascend(ball, ball.random_point(), [_STOCK_STEP * search.eps] * _STOCK_STEPS, slope)
        survivors += int((model.scores(last).argmax(dim=1) == labels).sum()) if len(last) else 0
    return survivors
