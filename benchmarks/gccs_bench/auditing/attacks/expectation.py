"""A random model's expected accuracy. One lucky draw is no break."""

from dataclasses import replace

import torch
from torch import Tensor

from gccs_plugin.torch_guards.devices import rows_of, sent

from .gradient_source import GradientSource
from .model import ModelUnderAttack
from .schedule import StepSchedule
from .search import Search

EXPECTED = "expected"
MEASURING_DRAWS = 100
_CHOOSING_DRAWS = 16
_PUSH = StepSchedule(20, first_step=0.5)


def chances(model: ModelUnderAttack, images: Tensor, draws: int = MEASURING_DRAWS) -> Tensor:
    """For each image, the share of draws in which the model is right. No attack has seen them.

    Calls with as many draws get the same ones, so that luck does not decide between two images.
    """
    right = torch.zeros(len(images), dtype=torch.float64)
    with model.same_draw(hash((torch.initial_seed(), draws)) % 2**31):
        for rows in torch.arange(len(images)).split(model.batch_size):
            points = sent(rows_of(images, rows), model.device)
            said = torch.stack([model.scores(points, 1).argmax(dim=1) for _ in range(draws)])
            right[rows] = (said == model.y[rows]).double().mean(dim=0)
    return right


def likeliest(chance: Tensor, among: Tensor) -> Tensor:
    """As many images as the model is expected to get right: those with the best chances."""
    count = min(round(float(chance.sum())), int(among.sum()))
    chosen = torch.zeros_like(among)
    chosen[chance.masked_fill(~among, -1).topk(count).indices] = True
    return chosen


def settle(search: Search, sources: list[GradientSource], images: Tensor, chance: Tensor) -> Tensor:
    """Return the chances on the worst points, given the `images` that a smaller budget left.

    The cascade leaves an image at the boundary of the mean outputs, where half the draws are still
    right, and skips those that the mean gets wrong. So every image is pushed on from there.
    """
    model = search.model
    candidates = [images, search.worst]
    for source in sources if search.eps else ():
        candidates.append(_pushed(search, replace(source, is_rough=True), candidates[-1]))
    # Chosen on some draws and measured on others, or the choice would pick out luck.
    rough = torch.stack([chances(model, one, _CHOOSING_DRAWS) for one in reversed(candidates)])
    choice = len(candidates) - 1 - rough.argmin(dim=0)
    for number, one in enumerate(candidates):
        search.worst[choice == number] = one[choice == number]
    measured = chances(model, search.worst)
    no_worse = measured > chance
    search.worst[no_worse] = images[no_worse]
    measured = measured.minimum(chance)

    search.still_robust = likeliest(measured, search.attacked)
    for rows in search.pools(torch.arange(len(measured))):
        search.predictions[rows] = model.scores(search.on_device(search.worst, rows)).argmax(dim=1)
    search.left_after, search.broken_by = {EXPECTED: float(measured.sum())}, {}
    return measured


def _pushed(search: Search, source: GradientSource, starts: Tensor) -> Tensor:
    model, ends = search.model, starts.clone()
    for rows in search.pools(torch.arange(len(starts))):
        aim, start = model.aim[rows], search.on_device(starts, rows)
        ends[rows] = source.climb(search.ball(rows), start, aim, _PUSH).to(ends.device)
    return ends
