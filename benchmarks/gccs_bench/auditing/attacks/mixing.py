"""The last word of a targeted attack, which must beat every other class at once.

Ascent zigzags between the target's rivals. Here a small linear program mixes the points so far,
and its prices for the rivals choose the next corner of the ball. That is Dantzig and Wolfe's
column generation, so on a linear model it ends at the optimum.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linprog
from torch import Tensor

from gccs_plugin.threat_models.norms import Ball
from gccs_plugin.torch_guards.devices import rows_of

from .aim import Aim
from .gradient_source import GradientSource
from .nearest import per_image
from .search import Search

_ROUNDS = 30
_ACROSS = 1e3  # A step of this many eps ends in a corner.
_MOST_RIVALS = 50
MIXED_AT_ONCE = 32  # Images. Each keeps a point from every round.


def mix_worst_points(search: Search, source: GradientSource) -> None:
    for rows in search.rows().split(MIXED_AT_ONCE) if search.still_robust.any() else ():
        start, aim = search.on_device(search.worst, rows), search.model.aim[rows]
        points = best_mixture(source, search.ball(rows), start, aim)
        search.record(rows, points, search.model.scores(points))


def best_mixture(source: GradientSource, ball: Ball, start: Tensor, aim: Aim) -> Tensor:
    """An image leaves when it falls, or when the prices show that it cannot."""
    model, places = source.model, torch.arange(len(start))
    if ball.norm.is_whole:  # A mixture of its points lies outside the ball.
        return start
    best, points, leads = start.clone(), [start], [_leads(model.scores(start), aim)]
    for _ in range(_ROUNDS):
        shares, prices, reached = _solved(torch.stack([one[places] for one in leads], dim=1))
        mixed = torch.zeros_like(rows_of(start, places))
        for share, one in zip(shares.T, points, strict=True):
            mixed.addcmul_(per_image(share, start), rows_of(one, places))
        mixed = ball[places].project(mixed)
        best.index_copy_(0, places.to(best.device), mixed)
        gradient = source.slope(mixed, replace(aim[places], prices=prices), 0)[0]
        corner = ball.norm.step(ball[places], mixed, gradient, _ACROSS * ball[places].eps)
        points.append(start.index_copy(0, places.to(start.device), corner))
        leads.append(leads[0].index_copy(0, places, _leads(model.scores(corner), aim[places])))
        bound = (prices * leads[-1][places].nan_to_num(posinf=0)).sum(dim=1)
        # Half of what can be had is clear of rounding.
        if not len(places := places[(bound > 0) & (reached < bound / 2)]):
            break
    return best


def _leads(z: Tensor, aim: Aim) -> Tensor:
    """The target's lead over each class, which is infinite over itself."""
    targets = aim.classes[:, None]
    return (z.gather(1, targets) - z).scatter(1, targets, torch.inf)


def _solved(leads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each image, the mixture whose least lead is highest, its prices, and that lead."""
    count, points, classes = leads.shape
    shares, prices = torch.eye(1, points).repeat(count, 1), torch.zeros(count, classes)
    reached = leads[:, 0].amin(dim=1)
    for at, table in enumerate(leads):
        rivals = table.amin(dim=0).topk(min(_MOST_RIVALS, classes - 1), largest=False).indices
        scale = float(table[:, rivals].abs().max()) or 1
        solved = linprog(
            np.r_[np.zeros(points), -1],
            np.c_[-table[:, rivals].T.double().numpy() / scale, np.ones(len(rivals))],
            np.zeros(len(rivals)),
            [np.r_[np.ones(points), 0]],
            [1],
            bounds=[(0, 1)] * points + [(None, None)],
        )
        if solved.success:
            shares[at], reached[at] = torch.tensor(solved.x[:-1]), -solved.fun * scale
            prices[at, rivals] = -torch.tensor(solved.ineqlin.marginals, dtype=prices.dtype)
    return shares, prices, reached
