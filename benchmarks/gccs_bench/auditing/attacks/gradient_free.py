"""Attacks that need no gradient, and the measurement of a model whose outputs are random.

`square_search` is a random search over square patches, and `enumerate_changes` tries every change
within a small L0 budget. `chances` and `settle` measure a random model's expected accuracy, and
choose the examples on which it is lowest.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gccs_plugin._support.devices import rows_of, to_device

from .gradient import GradientSource
from .model import ModelUnderAttack
from .schedule import StepSchedule
from .search import Search

# A square covers these shares of the image at the start of a fresh search, at the start of one from
# the best point, and at the end. Large squares explore faster, and small ones spoil less.
_FIRST_AREA, _REFINING_AREA, _LAST_AREA = 0.4, 0.04, 0.004


def square_search(search: Search, rows: Tensor, queries: int, *, from_best: bool = False) -> Tensor:
    """Run a random search over square patches, and return each image's highest margin.

    The nearest relative is Square Attack (Andriushchenko et al. 2020). This search works in every
    norm, and can start from the gradient attacks' best points in place of random stripes. The
    margins show whether it outdoes the gradient attacks even before any of its own attacks has
    succeeded.
    """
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
            better = to_device(margin >= reached[places], model.device)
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


# However small the network, the overhead of a pass costs as much as these bytes of activations.
_LEAST_BYTES = 100_000


def is_affordable(search: Search, most_bytes: float) -> bool:
    """Return whether trying every L0 change of one image fits in these bytes of activations."""
    model = search.model
    if not search.norm.is_whole or model.is_random or search.eps > math.log2(1 + most_bytes):
        return False
    values = model.x[0].numel()
    count = sum(math.comb(values, size) * 2**size for size in range(1, int(search.eps) + 1))
    return count * _LEAST_BYTES <= most_bytes and count * model.bytes_per_image <= most_bytes


def enumerate_changes(search: Search) -> None:
    """Try each image's sets of L0 changes, most promising first, until one is misclassified.

    The nearest relative is CornerSearch (Croce and Hein 2019), which also ranks single changes and
    then samples sets of them. Here the budget is small enough to try every set.
    """
    for row in search.rows().split(1) if search.still_robust.any() else ():
        clean = search.model.x[row].flatten().cpu()
        levels, places = torch.stack([clean != 0, clean != 1]).nonzero().T
        singles = torch.arange(len(places))
        single_margins = _tried(search, row, places[:, None], levels[:, None])
        for size in range(2, int(search.eps) + 1):
            if not search.still_robust[row]:
                break
            sets = torch.combinations(singles, size)
            sets = sets[(places[sets].sort().values.diff() > 0).all(dim=1)]
            sets = sets[single_margins[sets].sum(dim=1).argsort(descending=True)]
            _tried(search, row, places[sets], levels[sets])


def _tried(search: Search, row: Tensor, places: Tensor, levels: Tensor) -> Tensor:
    """Return the margin of each set of changes, up to the first batch with a success."""
    model, margins = search.model, torch.zeros(len(places))
    clean = model.images(row)
    for part in model.pools(torch.arange(len(places))):
        where = to_device(places[part], model.device)
        values = to_device(levels[part].float(), model.device)
        points = clean.flatten(1).expand(len(part), -1).scatter(1, where, values)
        points, rows = points.view(-1, *clean.shape[1:]), row.expand(len(part))
        margins[part] = model.aim[rows].margins(z := model.scores(points))
        if not search.record(rows, points, z).any():
            break
    return margins


EXPECTED = "expected"
# The reported accuracy is measured over this many draws, and each image's example is chosen over
# fewer. More draws give less noise, at one pass each.
MEASURING_DRAWS, _CHOOSING_DRAWS = 100, 16
# This run pushes each example on past the decision boundary of the mean outputs.
_PUSH = StepSchedule(20, first_step=0.5)


def chances(model: ModelUnderAttack, images: Tensor, draws: int = MEASURING_DRAWS) -> Tensor:
    """Return each image's share of correct predictions, over draws that no attack has seen.

    Calls with as many draws get the same ones, so that luck does not decide between two images.
    """
    right = torch.zeros(len(images), dtype=torch.float64)
    with model.same_draw(hash((torch.initial_seed(), draws)) % 2**31):
        for rows in model.batches():
            points = model.on_device(images, rows)
            predictions = torch.stack([model.scores(points, 1).argmax(dim=1) for _ in range(draws)])
            right[rows] = (predictions == model.y[rows]).double().mean(dim=0)
    return right


def likeliest(chance: Tensor, among: Tensor) -> Tensor:
    """Return a mask of the likeliest images, as many as the model is expected to get right."""
    count = min(round(float(chance.sum())), int(among.sum()))
    chosen = torch.zeros_like(among)
    chosen[chance.masked_fill(~among, -1).topk(count).indices] = True
    return chosen


def settle(search: Search, sources: list[GradientSource]) -> None:
    """Choose a random model's final examples, and measure its expected accuracy on each.

    The cascade stops at the decision boundary of the mean outputs, where half the draws are still
    correct, and skips the images that the mean misclassifies. So every example is pushed on from
    there, by expectation over transformation (Athalye et al. 2018) as in AutoAttack's `rand`
    version. An image keeps its example from the smaller budget if that one does more harm.
    """
    model = search.model
    images = search.smaller.adversarial if search.smaller else model.x
    candidates = [images, search.adversarial]
    for source in sources if search.eps else ():
        candidates.append(_pushed(search, replace(source, allows_bf16=True), candidates[-1]))
    # Examples are chosen on some draws and measured on others, or the choice would pick out luck.
    estimates = [chances(model, points, _CHOOSING_DRAWS) for points in reversed(candidates)]
    choice = len(candidates) - 1 - torch.stack(estimates).argmin(dim=0)
    for number, points in enumerate(candidates):
        search.adversarial[choice == number] = points[choice == number]
    measured = chances(model, search.adversarial)
    is_weaker = measured > search.chances
    search.adversarial[is_weaker] = images[is_weaker]
    search.chances = measured.minimum(search.chances)

    search.still_robust = likeliest(search.chances, search.attacked)
    for rows in model.pools(torch.arange(len(measured))):
        points = model.on_device(search.adversarial, rows)
        search.predictions[rows] = model.scores(points).argmax(dim=1)
    search.left_after, search.broken_by = {EXPECTED: float(search.chances.sum())}, {}


def _pushed(search: Search, source: GradientSource, starts: Tensor) -> Tensor:
    model, ends = search.model, starts.clone()
    for rows in model.pools(torch.arange(len(starts))):
        aim, start = model.aim[rows], model.on_device(starts, rows)
        ends[rows] = source.climb(search.ball(rows), start, aim, _PUSH).to(ends.device)
    return ends
