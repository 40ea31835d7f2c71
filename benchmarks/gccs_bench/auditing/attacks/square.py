"""Random search over square patches, after Andriushchenko et al. (2020). It needs no gradient.

The toolkits' versions return only successes. The cascade needs each image's margin, to see when
this search outdoes the gradients before it has broken anything.
"""

import torch
from torch import Tensor

from gccs_plugin.torch_guards.devices import rows_of, sent

from .search import Search

_FIRST_AREA, _REFINING_AREA, _LAST_AREA = 0.4, 0.04, 0.004  # Shares of the image.


def square_search(search: Search, rows: Tensor, queries: int, from_worst: bool = False) -> Tensor:
    """Return the highest margin that each image reached, from random stripes or its worst point."""
    first_area = _REFINING_AREA if from_worst else _FIRST_AREA
    reached = torch.full((len(rows),), -torch.inf)
    model = search.model
    for places in search.pools(torch.arange(len(rows))):
        ball = search.ball(rows[places])
        best = search.on_device(search.worst, rows[places]) if from_worst else ball.centre
        for query in range(queries):
            area = first_area * (_LAST_AREA / first_area) ** ((query / queries) ** 0.5)
            if query:
                points = ball.norm.patched(ball, best, _squares(best, area))
            else:
                points = best if from_worst else ball.norm.patched(ball, best, _stripes(best))
            z = model.scores(points)
            margin = model.aim[rows[places]].margins(z)
            # Ties move too, which lets the search cross the plateaus of a masked model.
            better = sent(margin >= reached[places], model.device)
            best = torch.where(better[:, None, None, None], points, best)
            reached[places] = torch.maximum(reached[places], margin)
            going = search.record(rows[places], points, z)
            if not going.any():
                break
            if not going.all():
                places, ball, best = places[going], ball[going], rows_of(best, going)
    return reached


def _signs(like: Tensor, width: int) -> Tensor:
    return torch.randint(2, (*like.shape[:2], 1, width), device=like.device) * 2.0 - 1


def _stripes(like: Tensor) -> Tensor:
    return _signs(like, like.shape[3]).expand_as(like)


def _squares(like: Tensor, area: float) -> Tensor:
    """One square at a random place in each image, with a random sign in each channel."""
    inside = []
    for length in like.shape[2:]:
        side = max(1, round(length * area**0.5))
        first = torch.randint(length - side + 1, (len(like), 1), device=like.device)
        position = torch.arange(length, device=like.device) - first
        inside.append(((position >= 0) & (position < side)).float())
    return _signs(like, 1) * inside[0][:, None, :, None] * inside[1][:, None, None, :]
