"""A random model's expected accuracy, in which one lucky draw is no successful attack.

The attack is expectation over transformation (Athalye et al. 2018), as in AutoAttack's `rand`
version. Here each example is also pushed on past the boundary of the mean outputs.
"""

from dataclasses import replace

import torch
from torch import Tensor

from .gradient_source import GradientSource
from .model import ModelUnderAttack
from .schedule import StepSchedule
from .search import Search

EXPECTED = "expected"
# The reported accuracy is measured over this many draws, and each image's example is chosen over
# fewer. More draws give less noise, at one pass each.
MEASURING_DRAWS, _CHOOSING_DRAWS = 100, 16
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


def settle(search: Search, sources: list[GradientSource], images: Tensor, chance: Tensor) -> Tensor:
    """Return the chances on the best examples, given the `images` that a smaller budget left.

    The cascade leaves an image at the boundary of the mean outputs, where half the draws are still
    right, and skips those that the mean gets wrong. So every image is pushed on from there.
    """
    model = search.model
    candidates = [images, search.adversarial]
    for source in sources if search.eps else ():
        candidates.append(_pushed(search, replace(source, allows_bf16=True), candidates[-1]))
    # Examples are chosen on some draws and measured on others, or the choice would pick out luck.
    estimates = [chances(model, points, _CHOOSING_DRAWS) for points in reversed(candidates)]
    choice = len(candidates) - 1 - torch.stack(estimates).argmin(dim=0)
    for number, points in enumerate(candidates):
        search.adversarial[choice == number] = points[choice == number]
    measured = chances(model, search.adversarial)
    no_worse = measured > chance
    search.adversarial[no_worse] = images[no_worse]
    measured = measured.minimum(chance)

    search.still_robust = likeliest(measured, search.attacked)
    for rows in model.pools(torch.arange(len(measured))):
        points = model.on_device(search.adversarial, rows)
        search.predictions[rows] = model.scores(points).argmax(dim=1)
    search.left_after, search.broken_by = {EXPECTED: float(measured.sum())}, {}
    return measured


def _pushed(search: Search, source: GradientSource, starts: Tensor) -> Tensor:
    model, ends = search.model, starts.clone()
    for rows in model.pools(torch.arange(len(starts))):
        aim, start = model.aim[rows], model.on_device(starts, rows)
        ends[rows] = source.climb(search.ball(rows), start, aim, _PUSH).to(ends.device)
    return ends
