"""Which images, and which of their competing classes, are worth another run."""

from functools import cached_property

import torch
from torch import Tensor

from .gradient import ascend_margin
from .gradient_source import GradientSource
from .schedule import RestartRound, StepSchedule
from .search import Search

_LEAST_RUNS = 8  # Or a small audit's late rounds would be empty.
_LEAST_OPTIMISM = 0.2
_SAFETY = 1.5  # A factor on the largest gain seen.
# A pair that falls shows only part of its gain, so the factor grows with the share that fell.
_SAFETY_FOR_FALLS = 6
_REMEMBERED = 0.7  # Of a round's reach in the next, since a few runs can miss rare large gains.


class ImageClassPairs:
    """For each image and near competing class, the share of the clean gap closed so far."""

    SAVED = ("gap_closed", "steps_spent", "likely_gain")

    def __init__(self, search: Search, source: GradientSource) -> None:
        self.search, self.plain_source = search, source
        self.earlier_steps = search.steps
        self.gap_closed = torch.full_like(search.model.competitor_margins, -torch.inf)
        self.steps_spent = torch.zeros_like(self.gap_closed)
        self.likely_gain = 0.0  # The most that a pair was likely to gain in the last round.

    @cached_property
    def source(self) -> GradientSource:
        return self.plain_source.smoothed_for(self.search.norm, self.search.eps)

    def attack(self, rows: Tensor, ranks: Tensor, schedule: StepSchedule) -> Tensor:
        """Return how much more of its gap each pair closed than before."""
        model = self.search.model
        competitors, clean = model.competitors[rows, ranks], model.competitor_margins[rows, ranks]
        reached = ascend_margin(
            self.search, rows, schedule, competitors=competitors, start="random", source=self.source
        )
        gap_closed, before = 1 - reached / clean.clamp_max(-1e-30), self.gap_closed[rows, ranks]
        self.gap_closed[rows, ranks] = torch.maximum(before, gap_closed)
        self.steps_spent[rows, ranks] += schedule.steps
        return (gap_closed.clamp_max(1) - before.clamp_min(0)).clamp_min(0)

    def restart_closest(self, planned: RestartRound, probes: int = 0) -> None:
        """Run the nearest misses, then every pair that a gain like theirs would break.

        On a nearly linear model that is none. Where margins are flat and then fall away it is
        many, but the near misses may not show it, so `probes` images are drawn at random too.
        """
        still_robust = self.search.rows()
        count = max(round(planned.least * len(still_robust)), _LEAST_RUNS)
        count = max(count, self.search.model.free_batch - probes)  # They cost next to nothing.
        left = max(round(planned.most * len(still_robust)), 4 * _LEAST_RUNS)
        # A pair that has had few steps has more left to gain.
        priority = (
            self.gap_closed
            + max(self.likely_gain, _LEAST_OPTIMISM) / self.steps_spent.clamp_min(1).sqrt()
        )
        probed = still_robust[torch.randperm(len(still_robust))[:probes]]
        priority[probed, priority[probed].argmax(dim=1)] = torch.inf
        count, gains = count + len(probed), torch.zeros(0)
        remembered = _REMEMBERED * self.likely_gain
        while True:
            priority[~self.search.still_robust] = -torch.inf
            if len(gains):
                fallen = 1 - len(self.search.rows()) / len(still_robust)
                safety = _SAFETY + _SAFETY_FOR_FALLS * fallen
                self.likely_gain = max(safety * float(gains.max()), remembered)
                priority[self.gap_closed.clamp_min(0) + self.likely_gain < 1] = -torch.inf
            count = min(count, left, int((priority > -torch.inf).sum()))
            if not count:
                return
            rows, ranks = torch.unravel_index(
                priority.flatten().topk(count).indices, priority.shape
            )
            gains = torch.cat([gains, self.attack(rows, ranks, planned.schedule)])
            priority[rows, ranks] = -torch.inf
            left, count = left - count, 3 * count
