"""Random search over square patches, after Andriushchenko et al. (2020). It needs no gradient.

Unlike their Square Attack, it works in every norm, can start from the gradients' best point, and
returns each image's margin. The cascade needs that margin to see whether this search outdoes the
gradients before any of its attacks has succeeded.
"""

import torch
from torch import Tensor

from gccs_plugin.torch_guards.devices import rows_of, sent

from .search import Search

# A square covers these shares of the image at the start of a fresh search, at the start of one from
# the best point, and at the end. Large squares explore faster, and small ones spoil less.
_FIRST_AREA, _REFINING_AREA, _LAST_AREA = 0.4, 0.04, 0.004


def square_search(search: Search, rows: Tensor, queries: int, *, from_best: bool = False) -> Tensor:
    """Search from random stripes or from the best points, and return the highest margins."""
    first_area = _REFINING_AREA if from_best else _FIRST_AREA
    reached = torch.full((len(rows),), -torch.inf)
    model = search.model
    for places in model.pools(torch.arange(len(rows))):
        ball = search.ball(rows[places])
        best = model.on_device(search.adversarial, rows[places]) if from_best else ball.centre
        for query in range(queries):
            area = first_area * (_LAST_AREA / first_area) ** ((query / queries) ** 0.5)
            if query:
                points = ball.norm.patched(ball, best, _squares(best, area))
            else:
                points = best if from_best else ball.norm.patched(ball, best, _stripes(best))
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
    """Return one square at a random place in each image, with a random sign in each channel."""
    inside = []
    for length in like.shape[2:]:
        side = max(1, round(length * area**0.5))
        first = torch.randint(length - side + 1, (len(like), 1), device=like.device)
        position = torch.arange(length, device=like.device) - first
        inside.append(((position >= 0) & (position < side)).float())
    return _signs(like, 1) * inside[0][:, None, :, None] * inside[1][:, None, None, :]
