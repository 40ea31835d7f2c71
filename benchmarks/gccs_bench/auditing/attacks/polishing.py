"""More runs on the nearest misses, for as long as their margins still rise enough to matter."""

import torch
from torch import Tensor

from gccs_plugin.threat_models.margins import competing_outputs

from .gradient import ascend_margin
from .gradient_source import GradientSource
from .schedule import Polishing
from .search import Search

_LEAST_IMAGES, _MOST_SHARE = 8, 0.35  # Of those that are still robust, in one round.
_USUAL_GAIN = 0.8  # A quantile of a round's gains in margin.
_ROUNDS_AHEAD = 5  # An image is worth a run if so many usual gains would break it.
_RUNS_FOR_A_FALL = 4  # Each image that fell lately earns so many runs in the next round.
_RUNS_IN_A_CYCLE = 3  # One of them is a restart.
_REMEMBERED = 0.8  # Of the evidence in the next round, since progress comes by fits and starts.


def polish(
    search: Search, source: GradientSource, plan: Polishing, most_steps: int, fallen: float
) -> None:
    """Runs go on from an image's worst point, or start afresh towards the class that leads there.

    `fallen` images have just fallen to long runs. On a nearly linear model that is none, and the
    first round gains nothing and is the last.
    """
    rows, runs = search.rows(), torch.ones_like(search.margin)
    is_targeted = search.model.aim.is_targeted  # Then no other stage has settled every image.
    count = len(rows) if is_targeted else max(round(plan.first_share * len(rows)), _LEAST_IMAGES)
    count, reach, idle = max(count, _limited(_RUNS_FOR_A_FALL * fallen, rows)), 0.0, 0
    for start, schedule in plan.runs():
        count = min(count, len(rows), (most_steps - search.steps) // schedule.steps)
        if count <= 0 or idle >= plan.idle_rounds:
            return
        # An image that has had few runs has more left to gain.
        rows = rows[(search.margin * runs.sqrt())[rows].topk(count).indices]
        before, runs[rows] = search.margin[rows], runs[rows] + 1
        # Where a batch has room to spare, the restarts of several rounds run side by side.
        rounds = max(1, search.model.free_batch // count) if start == "random" else 1
        competitors, each = _leading_competitors(search, rows).repeat(rounds), rows.repeat(rounds)
        ascend_margin(search, each, schedule, competitors=competitors, start=start, source=source)
        gains = search.margin[rows].clamp_max(0) - before
        fell = int((~search.still_robust[rows]).sum())
        reach = max(_ROUNDS_AHEAD * float(gains.quantile(_USUAL_GAIN)), _REMEMBERED * reach)
        fallen, idle = (
            _REMEMBERED * fallen + fell,
            0 if fell else idle + _RUNS_IN_A_CYCLE * (rounds - 1) + 1,
        )
        rows = search.rows()
        within_reach = int((search.margin[rows] + reach > 0).sum())
        count = _limited(max(within_reach, _RUNS_FOR_A_FALL * fallen), rows)


def _limited(count: float, rows: Tensor) -> int:
    return int(min(count, max(_MOST_SHARE * len(rows), _LEAST_IMAGES)))


def _leading_competitors(search: Search, rows: Tensor) -> Tensor:
    model, leaders = search.model, []
    for pool in search.pools(rows):
        z = model.scores(search.on_device(search.worst, pool))
        leaders.append(competing_outputs(z, model.y[pool]).argmax(dim=1))
    return torch.cat(leaders)
