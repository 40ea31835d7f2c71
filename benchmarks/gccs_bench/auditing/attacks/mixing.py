"""The last stage of a targeted attack, in which the target must beat every other class at once.

Gradient ascent zigzags between the target's rivals. Here a small linear program mixes the points
so far, and its dual weights for the rivals choose the next corner of the ball. That is Dantzig and
Wolfe's (1960) column generation, so on a linear model it ends at the optimum. The nearest attack
is the Frank-Wolfe attack (Chen et al. 2020), which mixes in one corner at a time with fixed steps.
"""

from dataclasses import replace

import numpy as np
import scipy
import torch
from torch import Tensor

from gccs_plugin.threat_models.norms import Ball
from gccs_plugin.torch_guards.devices import rows_of

from .aim import Aim
from .gradient_source import GradientSource
from .nearest import per_image
from .search import Search

# Each round costs three passes and a linear program, and brings the mixture nearer the optimum.
_ROUNDS = 30
# A step of this many eps ends in a corner of the ball.
_ACROSS = 1e3
# The program has a constraint for this many classes. More would slow it, and seldom bind.
_MOST_RIVALS = 50
# Each image keeps a point from every round, so this number of images bounds the memory.
MIXED_AT_ONCE = 32


def mix_best_points(search: Search, source: GradientSource) -> None:
    for rows in search.rows().split(MIXED_AT_ONCE) if search.still_robust.any() else ():
        start, aim = search.model.on_device(search.adversarial, rows), search.model.aim[rows]
        points = best_mixture(source, search.ball(rows), start, aim)
        search.record(rows, points, search.model.scores(points))


def best_mixture(source: GradientSource, ball: Ball, start: Tensor, aim: Aim) -> Tensor:
    """Return the best mixtures. An image leaves on success, or once the dual bound rules it out."""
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
