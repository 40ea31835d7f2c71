"""Which images, and which of their competing classes, are worth a longer run.

There is one rule. A round measures how much its runs gained over the shorter ones before them,
and the next round takes every pair that a few times that gain would break. On a nearly linear
model the gains vanish at once. On a flat margin they last, and so do the rounds.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .gradient import ascend_margin
from .gradient_source import GradientSource
from .model import nearest_classes
from .schedule import Effort, Start, StepSchedule
from .search import Search

_FIRST_REACH = 0.2  # What is assumed until a gain has been measured.
_LARGE_GAIN = 0.9  # A quantile of a round's gains.
_CAUTION_FOR_FALLS = 4  # A pair that falls shows only part of its gain.
_ALLOWANCE = 1.1  # On the largest such part.
_LEAST_CONTINUED = 100  # From so many steps, each image's best point is improved as well.
_REMEMBERED = 0.6  # Of the reach of such a round in the next, since its gains come by luck.
_SETTLING = 0.6  # A run's last step, times its length.
_SPARSE_WIDTH = 1.5  # Of the smoothing in L1 and L0.
_LEAST_STEPS = 3  # That a round takes for each image that is still robust.
_LEAST_RUNS = 4  # Both of the nearest misses and of the pairs that gained most.
# Shares of the images. Once few fall in a round, the next needs this many within its reach.
_FEW, _FEW_WITHIN_REACH = 0.005, 0.02
_LEAST_IMAGES = 100  # A smaller audit counts its shares as if it had so many.
_REPEATS = 4  # Of the nearest misses, where a batch has room to spare.
_MOST_ROUGH_STEPS = 30  # Longer runs make gains that bf16 cannot resolve.


@dataclass
class Restarts:
    search: Search
    plain_source: GradientSource
    effort: Effort

    SAVED = ("gap_closed", "gains", "reach", "ran_last")

    def __post_init__(self) -> None:
        self.competitors, margins = self._clean_margins()
        self.gaps = margins.abs().clamp_min(1e-30)
        # For each image and near competing class, in shares of its gap on the clean image.
        self.gap_closed, self.gains = torch.zeros_like(margins), torch.zeros_like(margins)
        self.reach, self.ran_last = _FIRST_REACH, torch.ones_like(margins, dtype=torch.bool)

    @cached_property
    def source(self) -> GradientSource:
        rough = replace(self.plain_source, is_rough=True)
        return rough.smoothed_for(self.search.norm, self.search.eps)

    def try_the_best_class(self) -> None:
        source, schedule = replace(self.plain_source, is_rough=True), self.effort.margin_steps
        ascend_margin(self.search, self.search.rows(), StepSchedule(schedule), source)

    def try_each_class(self) -> None:
        """A few steps towards each near competing class, to learn which are worth more."""
        search, effort = self.search, self.effort
        for group in torch.arange(self.gaps.shape[1]).split(effort.competitors_at_once):
            before = search.rows()
            pairs = torch.cartesian_prod(group, before).flip(1)  # The nearest classes go first.
            self._run(pairs, StepSchedule(effort.targeted_steps))
            if len(search.rows()) == len(before):
                break  # These competing classes broke nothing, so farther ones are unlikely to.

    def run_short_rounds(self) -> None:
        for steps in self.effort.restart_steps:
            self._round(steps)

    def run_long_rounds(self) -> None:
        """The first always runs, since short runs can hide a slow climb altogether.

        After the second, they grow longer only while images fall.
        """
        search, lengths, idle = self.search, self.effort.long_steps, 0
        if search.model.is_random or not lengths:  # Its luck would pass for progress.
            return
        level, images = 0, max(len(search.still_robust), _LEAST_IMAGES)
        while True:
            fallen = self._round(lengths[level]) / images
            idle = 0 if fallen else idle + 1
            level = min(level + bool(fallen or not level), len(lengths) - 1)
            # Where a stand-in is fooled and the model is not, a longer run is no cure.
            hopeful = self._within_reach() & (self.gap_closed < 1)
            within_reach = int(hopeful.any(dim=1).sum()) / images
            negligible = _FEW if fallen > _FEW else _FEW_WITHIN_REACH
            if idle >= self.effort.idle_rounds or within_reach <= negligible:
                return

    def _within_reach(self) -> Tensor:
        return (self.gap_closed + self.reach >= 1) & self.search.still_robust[:, None]

    def _round(self, steps: int) -> int:
        """Return how many images fell."""
        if not (standing := len(self.search.rows())):
            return 0
        chosen, before = self._chosen(steps), self.gap_closed.clone()
        # Units that are off need the smoothing, but only at first.
        last_step = min(StepSchedule.last_step, _SETTLING / steps)
        schedule = StepSchedule(steps, smoothed=0.3, momentum=0.3, last_step=last_step)
        pairs, is_slow_climb = self._filling_a_batch(chosen), steps >= _LEAST_CONTINUED
        is_sparse = self.search.norm.is_sparse
        if is_sparse:  # A few units move far, which only a wide smoothing foresees.
            self._run(pairs, replace(schedule, width=_SPARSE_WIDTH, smoothed=StepSchedule.smoothed))
        if not (is_sparse and is_slow_climb):
            self._run(pairs, schedule)
        if is_slow_climb:
            leading = self.gap_closed == self.gap_closed.amax(dim=1, keepdim=True)
            schedule = replace(schedule, steps=steps // 2, first_step=1.2, width=0)
            self._run((leading & self._within_reach()).nonzero(), schedule, "worst")
        self.gains = (self.gap_closed - before).where(chosen, self.gains)
        fallen = standing - len(self.search.rows())
        remembered = _REMEMBERED * self.reach if is_slow_climb else 0
        self.reach = max(self._measured_reach(chosen, fallen / standing), remembered)
        self.ran_last = chosen
        return fallen

    def _measured_reach(self, chosen: Tensor, fallen_share: float) -> float:
        # A pair that has skipped a round gains two rounds' worth, which says nothing of the next.
        is_typical = chosen & self.ran_last
        gains = self.gains[is_typical if is_typical.any() else chosen]
        caution = self.effort.caution * (1 + _CAUTION_FOR_FALLS * fallen_share)
        # However rare it is, a gain that broke one image may break another.
        has_fallen = (self.gap_closed >= 1) & ~self.search.still_robust[:, None]
        breaking = float(self.gains.where(is_typical & has_fallen, 0).max())
        return max(caution * float(gains.quantile(_LARGE_GAIN)), _ALLOWANCE * breaking)

    def _chosen(self, steps: int) -> Tensor:
        """The pairs within reach, though the longer the runs, the fewer classes of one image."""
        rows = self.search.rows()
        places = self.gap_closed.argsort(dim=1, descending=True).argsort(dim=1)
        chosen = self._within_reach() & (places * steps < self.effort.steps_for_classes)
        least = max(_LEAST_STEPS * len(rows) // steps, self.search.model.free_batch // _REPEATS)
        # The near misses of a model may be of another kind than the pairs that are still rising.
        rising = self.gains + 1e-6 * torch.rand_like(self.gains)
        for worth, count in ((self.gap_closed, least), (rising, 0)):
            best = worth[rows].flatten().argsort(descending=True)[: max(count, _LEAST_RUNS)]
            at, ranks = torch.unravel_index(best, worth[rows].shape)
            chosen[rows[at], ranks] = True
        return chosen

    def _filling_a_batch(self, chosen: Tensor) -> Tensor:
        """A row and a rank for each run. Restarts side by side stand in for longer runs."""
        pairs = chosen.nonzero()[self.gap_closed[chosen].argsort(descending=True)]
        spare = max(0, self.search.model.free_batch - len(pairs))
        return torch.cat([pairs, pairs.repeat_interleave(_REPEATS, dim=0)[:spare]])

    def _run(self, pairs: Tensor, schedule: StepSchedule, start: Start = "random") -> None:
        rows, ranks = pairs.T
        source = replace(self.source, is_rough=schedule.steps <= _MOST_ROUGH_STEPS)
        competitors = self.competitors[rows, ranks]
        reached = ascend_margin(self.search, rows, schedule, source, competitors, start)
        closed = 1 + reached.clamp_max(0) / self.gaps[rows, ranks]
        places = rows * self.gaps.shape[1] + ranks
        self.gap_closed.view(-1).scatter_reduce_(0, places, closed, "amax")

    def _clean_margins(self) -> tuple[Tensor, Tensor]:
        """The competing classes and their margins, as the source sees them."""
        model, source = self.search.model, self.plain_source
        if source.stand_in is None:
            return model.competitors, model.competitor_margins
        z = torch.cat([source.outputs(model.images(rows)) for rows in model.batches()])
        if model.aim.is_targeted:
            return model.competitors, model.aim.margins(z)[:, None]
        return nearest_classes(z, model.y)
