"""The gradient stages of the audit, and the rule that chooses what each round attacks again."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .gradient import GradientSource, ascend_margin, mix_best_points
from .model import nearest_classes
from .schedule import LONG, MARGIN, RESTARTS, TARGETED, Effort, Start, StepSchedule
from .search import Search

# The reach is the share of a clean margin that another run may close. A pair of image and wrong
# class is within reach if it lacks no more than that. The reach starts at this value.
_FIRST_REACH = 0.2
# This quantile of a round's improvements counts as large. A higher one restarts more pairs.
_LARGE_GAIN = 0.9
# A successful run stops at the boundary, which hides the rest of its improvement. So the reach
# grows by this multiple of the round's success rate.
_CAUTION_FOR_SUCCESSES = 4
# The reach is also at least this multiple of the largest improvement that led to a success.
_ALLOWANCE = 1.1
# Rounds of at least this many steps also continue from each image's best point. Shorter ones gain
# more from a fresh start.
_LEAST_CONTINUED = 100
# Improvements in such rounds come by luck, so the next round keeps this share of the reach.
_REMEMBERED = 0.6
# A run's last step is at most this divided by its length, so that longer runs settle more finely.
_SETTLING = 0.6
# In L1 and L0 a few units move far, which only a smoothing of this width foresees.
_SPARSE_WIDTH = 1.5
# Even if nothing is within reach, a round spends this many steps for each robust image.
_LEAST_STEPS = 3
# A round always runs this many of the smallest margins, and of the pairs that improved most.
_LEAST_RUNS = 4
# The long rounds end when at most the first share of the images is within reach. If a round's
# success rate was also that low, the second share applies. Lower shares give longer audits.
_FEW, _FEW_WITHIN_REACH = 0.005, 0.02
# A smaller audit counts those shares as if it had this many images, or one image would exceed them.
_LEAST_IMAGES = 100
# Where a batch has room to spare, the smallest margins get up to this many more runs in it.
_REPEATS = 4
# Runs up to this length may use bf16. Longer ones make improvements that it cannot resolve.
_MOST_BF16_STEPS = 30


@dataclass
class GradientStages:
    """Runs ever longer PGD with one source of gradients, on ever fewer images and wrong classes.

    The nearest relative is Adaptive Auto Attack (Liu et al. 2022), which also moves iterations from
    hopeless images to promising ones, by discarding those that are hardest to attack. Here each
    round measures how much its runs improved on the shorter ones before them. A few times that
    improvement is called the reach. The next round takes every pair of image and wrong class whose
    remaining margin is under the reach. On a nearly linear model the improvements vanish at once.
    On a flat margin they last, and so do the rounds.

    Attributes:
        gap_closed: For each image and wrong class, the share of the clean margin that the best run
            has closed. At 1, the attack succeeds.
        gains: By how much the pair's last round raised that share.
    """

    search: Search
    plain_source: GradientSource
    effort: Effort

    SAVED = ("gap_closed", "gains", "reach", "ran_last")

    def __post_init__(self) -> None:
        self.competitors, margins = self._clean_margins()
        self.gaps = margins.abs().clamp_min(1e-30)
        self.gap_closed, self.gains = torch.zeros_like(margins), torch.zeros_like(margins)
        self.reach, self.ran_last = _FIRST_REACH, torch.ones_like(margins, dtype=torch.bool)

    @cached_property
    def source(self) -> GradientSource:
        fast = replace(self.plain_source, allows_bf16=True)
        return fast.smoothed_for(self.search.norm, self.search.eps)

    def run(self, stage: str) -> None:
        """Run one of the `WHITE_BOX` stages on the images that are still robust."""
        search = self.search
        if stage == MARGIN:
            fast = replace(self.plain_source, allows_bf16=True)
            ascend_margin(search, search.rows(), StepSchedule(self.effort.margin_steps), fast)
        elif stage == TARGETED:
            self._try_each_class()
        elif stage == RESTARTS:
            for steps in self.effort.restart_steps:
                self._round(steps)
        elif stage == LONG:
            if not search.model.is_random:  # Lucky draws would pass for progress.
                self._run_long_rounds()
            if search.model.aim.is_targeted:
                mix_best_points(search, self.plain_source)

    def _try_each_class(self) -> None:
        """Take a few steps towards each wrong class, to learn which ones are worth more."""
        search, effort = self.search, self.effort
        for group in torch.arange(self.gaps.shape[1]).split(effort.competitors_at_once):
            before = search.rows()
            pairs = torch.cartesian_prod(group, before).flip(1)  # The nearest classes go first.
            self._run_pairs(pairs, StepSchedule(effort.targeted_steps))
            if len(search.rows()) == len(before):
                break  # No attack towards these classes succeeded, so farther ones are unlikely to.

    def _run_long_rounds(self) -> None:
        """Run long rounds until they no longer pay.

        The first always runs, since short runs can hide a slow climb altogether. After the second,
        they grow longer only while attacks succeed.
        """
        lengths, level, idle = self.effort.long_steps, 0, 0
        images = max(len(self.search.still_robust), _LEAST_IMAGES)
        while True:
            success_rate = self._round(lengths[level]) / images
            idle = 0 if success_rate else idle + 1
            if success_rate or level == 0:
                level = min(level + 1, len(lengths) - 1)
            # Where a surrogate is fooled and the model is not, a longer run is no cure.
            hopeful = self._within_reach() & (self.gap_closed < 1)
            within_reach = int(hopeful.any(dim=1).sum()) / images
            negligible = _FEW if success_rate > _FEW else _FEW_WITHIN_REACH
            if idle >= self.effort.idle_rounds or within_reach <= negligible:
                return

    def _within_reach(self) -> Tensor:
        return (self.gap_closed + self.reach >= 1) & self.search.still_robust[:, None]

    def _round(self, steps: int) -> int:
        """Restart the promising pairs, and return on how many images the attack succeeded."""
        if not (robust := len(self.search.rows())):
            return 0
        chosen, before = self._chosen(steps), self.gap_closed.clone()
        # Inactive units need the smoothing, but only at the start of a run.
        last_step = min(StepSchedule.last_step, _SETTLING / steps)
        schedule = StepSchedule(steps, smoothed=0.3, momentum=0.3, last_step=last_step)
        pairs, is_long = self._filling_a_batch(chosen), steps >= _LEAST_CONTINUED
        is_sparse = self.search.norm.is_sparse
        if is_sparse:
            wide = replace(schedule, width=_SPARSE_WIDTH, smoothed=StepSchedule.smoothed)
            self._run_pairs(pairs, wide)
        if not (is_sparse and is_long):
            self._run_pairs(pairs, schedule)
        if is_long:
            leading = self.gap_closed == self.gap_closed.amax(dim=1, keepdim=True)
            schedule = replace(schedule, steps=steps // 2, first_step=1.2, width=0)
            self._run_pairs((leading & self._within_reach()).nonzero(), schedule, "best")
        self.gains = (self.gap_closed - before).where(chosen, self.gains)
        successes = robust - len(self.search.rows())
        remembered = _REMEMBERED * self.reach if is_long else 0
        self.reach = max(self._measured_reach(chosen, successes / robust), remembered)
        self.ran_last = chosen
        return successes

    def _measured_reach(self, chosen: Tensor, success_rate: float) -> float:
        """Return the share of a clean margin that the next round can be expected to close."""
        # A pair that has skipped a round gains two rounds' worth, which says nothing of the next.
        is_typical = chosen & self.ran_last
        gains = self.gains[is_typical if is_typical.any() else chosen]
        caution = self.effort.caution * (1 + _CAUTION_FOR_SUCCESSES * success_rate)
        # However rare it is, an improvement that sufficed for one image may suffice for another.
        has_succeeded = (self.gap_closed >= 1) & ~self.search.still_robust[:, None]
        sufficient = float(self.gains.where(is_typical & has_succeeded, 0).max())
        return max(caution * float(gains.quantile(_LARGE_GAIN)), _ALLOWANCE * sufficient)

    def _chosen(self, steps: int) -> Tensor:
        """Return a mask of the pairs to run. The longer the runs, the fewer classes of an image."""
        rows = self.search.rows()
        places = self.gap_closed.argsort(dim=1, descending=True).argsort(dim=1)
        chosen = self._within_reach() & (places * steps < self.effort.steps_for_classes)
        least = max(_LEAST_STEPS * len(rows) // steps, self.search.model.free_batch // _REPEATS)
        # The pairs that are still improving may be other ones than those with the least margin.
        improving = self.gains + 1e-6 * torch.rand_like(self.gains)
        for priority, count in ((self.gap_closed, least), (improving, 0)):
            best = priority[rows].flatten().argsort(descending=True)[: max(count, _LEAST_RUNS)]
            positions, ranks = torch.unravel_index(best, priority[rows].shape)
            chosen[rows[positions], ranks] = True
        return chosen

    def _filling_a_batch(self, chosen: Tensor) -> Tensor:
        """Return each run's row and class rank, with the best pairs repeated to fill a batch."""
        pairs = chosen.nonzero()[self.gap_closed[chosen].argsort(descending=True)]
        spare = max(0, self.search.model.free_batch - len(pairs))
        return torch.cat([pairs, pairs.repeat_interleave(_REPEATS, dim=0)[:spare]])

    def _run_pairs(self, pairs: Tensor, schedule: StepSchedule, start: Start = "random") -> None:
        rows, ranks = pairs.T
        source = replace(self.source, allows_bf16=schedule.steps <= _MOST_BF16_STEPS)
        aim = self.search.model.aim[rows].towards(self.competitors[rows, ranks])
        reached = ascend_margin(self.search, rows, schedule, source, aim, start)
        closed = 1 + reached.clamp_max(0) / self.gaps[rows, ranks]
        places = rows * self.gaps.shape[1] + ranks
        self.gap_closed.view(-1).scatter_reduce_(0, places, closed, "amax")

    def _clean_margins(self) -> tuple[Tensor, Tensor]:
        """Return each image's wrong classes and their margins, as the source sees them."""
        model, source = self.search.model, self.plain_source
        if source.surrogate is None:
            return model.competitors, model.competitor_margins
        z = torch.cat([source.scores(model.images(rows)) for rows in model.batches()])
        if model.aim.is_targeted:
            return model.competitors, model.aim.margins(z)[:, None]
        return nearest_classes(z, model.y)
