"""Which images, and which of their rivals, are worth another run."""

import torch
from torch import Tensor

from ._gradient import ascend_margin
from ._guide import Guide
from ._schedule import Course, Round
from ._search import Search

_LEAST_RUNS = 8  # Or a small audit's late rounds would be empty.
_LEAST_OPTIMISM = 0.2
_SAFETY = 1.5  # A factor on the largest gain seen.
_REMEMBERED = 0.7  # Of a round's reach in the next, since a few runs can miss rare large gains.


class Pairs:
    """For each image and each of its nearest rivals, the share of the clean gap closed so far."""

    def __init__(self, search: Search, guide: Guide) -> None:
        self.search, self.guide = search, guide
        self.closed = torch.full_like(search.model.rival_margins, -torch.inf)
        self.spent = torch.zeros_like(self.closed)
        self.reach = 0.0  # The most that a pair was likely to gain in the last round.

    def attack(self, rows: Tensor, ranks: Tensor, course: Course) -> Tensor:
        """Return how much more of its gap each pair closed than before."""
        model = self.search.model
        rivals, clean = model.rivals[rows, ranks], model.rival_margins[rows, ranks]
        reached = ascend_margin(
            self.search, rows, course, rivals=rivals, start="random", guide=self.guide
        )
        closed, before = 1 - reached / clean.clamp_max(-1e-30), self.closed[rows, ranks]
        self.closed[rows, ranks] = torch.maximum(before, closed)
        self.spent[rows, ranks] += course.steps
        return (closed.clamp_max(1) - before.clamp_min(0)).clamp_min(0)

    def race(self, planned: Round, probes: int = 0) -> None:
        """Run the nearest misses, then every pair that a gain like theirs would break.

        On a nearly linear model that is none. Where margins are flat and then fall away it is
        many, but the near misses may not show it, so `probes` images are drawn at random too.
        """
        standing = self.search.rows()
        count = max(round(planned.least * len(standing)), _LEAST_RUNS)
        left = max(round(planned.most * len(standing)), 4 * _LEAST_RUNS)
        # A pair that has had few steps has more left to gain.
        hope = self.closed + max(self.reach, _LEAST_OPTIMISM) / self.spent.clamp_min(1).sqrt()
        probed = standing[torch.randperm(len(standing))[:probes]]
        hope[probed, hope[probed].argmax(dim=1)] = torch.inf
        count, gains = count + len(probed), torch.zeros(0)
        remembered = _REMEMBERED * self.reach
        while True:
            hope[~self.search.standing] = -torch.inf
            if len(gains):
                self.reach = max(_SAFETY * float(gains.max()), remembered)
                hope[self.closed.clamp_min(0) + self.reach < 1] = -torch.inf
            count = min(count, left, int((hope > -torch.inf).sum()))
            if not count:
                return
            rows, ranks = torch.unravel_index(hope.flatten().topk(count).indices, hope.shape)
            gains = torch.cat([gains, self.attack(rows, ranks, planned.course)])
            hope[rows, ranks] = -torch.inf
            left, count = left - count, 3 * count
