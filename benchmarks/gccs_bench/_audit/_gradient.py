"""Projected gradient ascent, from which an image leaves as soon as it fools the model."""

from typing import Literal

import torch
from torch import Tensor

from gccs_adapters._guard import Guarded

from ._search import Search
from ._subject import margins

Start = Literal["clean", "random"]

_LAST_STEP = 0.02


def climb(
    search: Search,
    rows: Tensor,
    steps: int,
    *,
    rivals: Tensor | None = None,
    start: Start = "clean",
    first_step: float = 2.0,
    decay: float = 2.0,
    surrogate: Guarded | None = None,
) -> Tensor:
    """Raise each image's margin, towards `rivals` if given; return the highest that it reached.

    Steps follow the gradient's direction only, so the logits' scale has no effect. Their size
    falls from `first_step` times eps, with the share of steps left to the power of `decay`.
    """
    reached = torch.full((len(rows),), -torch.inf)
    subject = search.subject
    for places in search.batches(torch.arange(len(rows))):
        ball = search.ball(rows[places])
        points = ball.random_point() if start == "random" else ball.centre
        for step in range(steps + 1):
            points = points.detach().requires_grad_(step < steps)
            z = subject.scores(points) if surrogate else subject.logits(points)
            labels = subject.y[rows[places]].to(z.device)
            aims = None if rivals is None else rivals[places].to(z.device)
            margin = margins(surrogate(points) if surrogate else z, labels, aims)
            reached[places] = torch.maximum(reached[places], margin.detach().cpu())
            going = search.record(rows[places], points.detach(), z.detach())
            if step == steps or not going.any():
                break
            gradient, usable = _unit_gradient(margin, points)
            if step == 0 and start == "clean" and rivals is None and not surrogate:
                search.without_gradient[rows[places]] = ~usable.cpu()
            points = points.detach()
            if not going.all():
                places, ball = places[going], ball[going]
                points, gradient = points[going], gradient[going]
            size = search.eps * (_LAST_STEP + first_step * (1 - step / steps) ** decay)
            points = ball.project(points.add(ball.direction(gradient, points), alpha=size))
    return reached


def _unit_gradient(values: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's gradient at a mean size of 1, and whether it was finite and not all zero."""
    (gradient,) = torch.autograd.grad(values.sum(), points)
    size = gradient.abs().mean(dim=(1, 2, 3), keepdim=True)
    usable = (size.isfinite() & (size > 0)).flatten()
    gradient = gradient / size
    return (gradient if usable.all() else gradient.nan_to_num(0, 0, 0)), usable


def survivors_of_stock_pgd(search: Search, rows: Tensor, steps: int = 20) -> int:
    """How many of these images withstand PGD as toolkits run it: on cross-entropy, fixed steps."""
    survivors, subject = 0, search.subject
    for batch in search.batches(rows):
        ball, labels = search.ball(batch), subject.y[batch].to(subject.device)
        points = ball.random_point()
        for step in range(steps + 1):
            z = subject.model(points.requires_grad_(step < steps))
            going = z.argmax(dim=1) == labels
            if step == steps or not going.any():
                survivors += int(going.sum())
                break
            loss = torch.nn.functional.cross_entropy(z, labels, reduction="none")
            gradient = _unit_gradient(loss, points)[0][going]
            ball, labels, points = ball[going], labels[going], points.detach()[going]
            move = ball.direction(gradient, points) * (search.eps / 4)
            points = ball.project(points + move)
    return survivors
