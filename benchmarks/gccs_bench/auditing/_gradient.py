"""The audit's gradient attacks. An image leaves a run as soon as it fools the model."""

from typing import Literal

import torch
from torch import Tensor

from gccs_adapters.guard import Guarded
from gccs_plugin.common.ascent import ascend
from gccs_plugin.common.margins import margins

from ._schedule import SCHEDULE
from ._search import Search

Start = Literal["clean", "random"]

_STOCK_STEPS, _STOCK_STEP = 20, 0.25


def ascend_margin(
    search: Search,
    rows: Tensor,
    steps: int,
    *,
    rivals: Tensor | None = None,
    start: Start = "clean",
    first_step: float = SCHEDULE.first_step,
    decay: float = SCHEDULE.step_decay,
    surrogate: Guarded | None = None,
) -> Tensor:
    """Raise each image's margin, towards `rivals` if given; return the highest that it reached.

    The step falls from `first_step` times eps, with the share of steps left to the power `decay`.
    """
    reached = torch.full((len(rows),), -torch.inf)
    model = search.model
    shares = [SCHEDULE.last_step + first_step * (1 - at / steps) ** decay for at in range(steps)]
    places, at_clean_images = rows[:0], False  # Of the batch in hand.

    def score(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal places, at_clean_images
        attacked = rows[places]
        if at_clean_images and points.requires_grad:
            points.register_hook(lambda gradient: search.note_gradient(attacked, gradient))
        at_clean_images = False
        z = model.scores(points) if surrogate else model.logits(points)
        aims = None if rivals is None else rivals[places].to(z.device)
        margin = margins(
            surrogate(points) if surrogate else z, model.y[attacked].to(z.device), aims
        )
        reached[places] = torch.maximum(reached[places], margin.detach().cpu())
        going = search.record(attacked, points.detach(), z.detach())
        places = places[going]
        return margin, going

    for batch in search.batches(torch.arange(len(rows))):
        places = batch
        ball = search.ball(rows[places])
        at_clean_images = start == "clean" and rivals is None and not surrogate
        first = ball.random_point() if start == "random" else ball.centre
        last = ascend(ball, first, (search.eps * share for share in shares), score)
        if len(last):
            score(last)
    return reached


def survivors_of_stock_pgd(search: Search, rows: Tensor) -> int:
    """How many of these images withstand PGD as toolkits run it: on cross-entropy, fixed steps."""
    labels: Tensor

    def score(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal labels
        z = search.model.network(points)
        loss = torch.nn.functional.cross_entropy(z, labels, reduction="none")
        going = z.argmax(dim=1) == labels
        labels = labels[going]
        return loss, going

    survivors = 0
    for batch in search.batches(rows):
        ball, labels = search.ball(batch), search.model.y[batch].to(search.model.device)
        last = ascend(ball, ball.random_point(), [_STOCK_STEP * search.eps] * _STOCK_STEPS, score)
        survivors += int(score(last)[1].sum()) if len(last) else 0
    return survivors
