"""The order of the audit's attacks. Each stage takes the images that are still robust."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from .attacks.gradient import GradientSource, ascend_margin, own_source
from .attacks.gradient_free import enumerate_changes, is_affordable, settle, square_search
from .attacks.minimum_norm import MinimumNormAttack
from .attacks.model import ModelUnderAttack
from .attacks.restarts import GradientStages
from .attacks.schedule import (
    BYPASS,
    EXHAUSTIVE,
    GRADIENT_FREE,
    LONG,
    MARGIN,
    PATHS,
    RESTARTS,
    TARGETED,
    THOROUGH,
    WHITE_BOX,
    Effort,
    StepSchedule,
)
from .attacks.search import NearestExamples, Search
from .diagnosis import Diagnosis, Examination
from .distances import DistanceSearch
from .stages import Stages

DISTANCES = "distances"
# On the progress bar, the search for smallest perturbations counts as this many budgets.
WORK_OF_DISTANCES = 4
# A thorough audit spends about this share of its time after the standard one has ended.
_SHARE_OF_THOROUGH = 0.75

# While the gradient-free search pays, its length grows by this factor, up to about AutoAttack's
# 5,000 queries. It then starts afresh for as long as attacks succeed.
_QUERY_GROWTH, _MOST_QUERIES = 4, 5120
# It pays if an attack succeeds, or if it beats the gradients' margin on this share of its images.
_OUTDONE_SHARE = 0.1
# It starts on at least this many images, since fewer could not show that share.
_LEAST_SEARCHED = 20
# An image with no gradient and no bypass depends on it alone, and gets this many times the queries.
_BLIND_FACTOR = 4
# After a bypass, the search goes on where less than this share of the clean margin is left.
_NEAR_MISS = 0.08
# Each path first gets one run of ordinary PGD, with a constant step size of a quarter of eps.
_ON_EACH_PATH = StepSchedule(20, first_step=0, last_step=0.25)
# The progress bar assumes that the stages take these shares of the time.
_SHARES_OF_WORK = {MARGIN: 0.07, TARGETED: 0.4, RESTARTS: 0.18, LONG: 0.3, GRADIENT_FREE: 0.05}


@dataclass
class ChunkAttack:
    """Runs all the attacks on one chunk of images, at each budget and for smallest perturbations.

    Attributes:
        audited: The model with its true labels, on which its gradient is checked.
        aimed: The same model with the attacker's targets, or `audited` if there are none.
        examples: For each budget, other attacks' examples by their names.
    """

    audited: ModelUnderAttack
    aimed: ModelUnderAttack
    effort: Effort
    examination: Examination
    examples: Mapping[float, Mapping[str, Tensor]]
    stages: Stages

    def at_budgets(self, budgets: list[float]) -> list[Search]:
        """Attack at each of the ascending budgets, and return the searches."""
        if not self.aimed.is_random:
            return self._searches(budgets)
        searches: list[Search] = []
        for budget in budgets:  # Each is settled before the next one starts from its examples.
            (search,) = self._searches([budget], searches[-1] if searches else None)
            diagnosis, draws = self.examination.probed(self.audited, budget), self.effort.draws
            indirect = self.examination.indirect_sources(self.aimed, diagnosis, budget, draws)
            own = [] if self.aimed.gradient_failure else [own_source(self.aimed)]
            settle(search, [*own, *chain.from_iterable(indirect.values())])
            searches.append(search)
        return searches

    def _searches(self, budgets: list[float], smaller: Search | None = None) -> list[Search]:
        """Run the cascades at these budgets, which go on from the search at a `smaller` one.

        Each effort ends at all budgets before the next begins. So the work of a lower effort is
        exactly the beginning of a higher one's, however many budgets there are.
        """
        searches, cascades = [], []
        for budget in budgets:
            smaller = Search(self.aimed, budget, self.examination.norm, smaller)
            searches.append(smaller)
            if budget > 0:
                cascades.append(self._begun(smaller, self.effort.builds_on or self.effort))
            else:
                self.examination.probed(self.audited, budget)
        if not self.effort.stops_early:
            for cascade in cascades:
                cascade.search.catch_up()
                cascade.run_remaining_stages()
        if self.effort.builds_on:
            for cascade in cascades:
                cascade.search.catch_up()
                self._begun(cascade.search, self.effort).run_remaining_stages()
        for search in searches:
            search.catch_up()
            for name, images in self.examples.get(search.eps, {}).items():
                search.offer(images)
                search.finish(name)
        return searches

    def smallest_perturbations(self, searches: list[Search]) -> NearestExamples:
        """Find the nearest examples, and share them with the searches so that the figures agree."""
        norm = self.examination.norm
        nearest = NearestExamples(self.aimed, norm)
        diagnosis = self.examination.probed(self.audited, self.examination.budgets[0])
        own = MinimumNormAttack(nearest, own_source(self.aimed))
        for effort in filter(None, [self.effort.builds_on, self.effort]):
            indirect = self.examination.indirect_sources(self.aimed, diagnosis, 0, effort.draws)
            stages = self._stages_of(effort, DISTANCES, WORK_OF_DISTANCES)
            DistanceSearch(own, effort, diagnosis, indirect).run(stages)
        for search in searches:
            nearest.offer(search.adversarial, ~search.still_robust)
        nearest.confirm()
        for search in searches:
            within = norm.with_rounding(search.eps, nearest.points[0].numel())
            search.offer(nearest.points, nearest.distances <= within)
            search.finish(DISTANCES)
        return nearest

    def _begun(self, search: Search, effort: Effort) -> "Cascade":
        """Return this effort's cascade, after its short stages."""
        cascade = Cascade(search, effort, self._stages_of(effort, search.eps))
        cascade.run_short_stages(self.examination, self.audited)
        return cascade

    def _stages_of(self, effort: Effort, key: object, weight: float = 1) -> Stages:
        """Return stages with their own seeds, checkpoint and part of the progress bar."""
        if effort.builds_on:
            stages = replace(self.stages, seed=f"{self.stages.seed} {THOROUGH}")
            return stages.under([key, THOROUGH], weight * _SHARE_OF_THOROUGH)
        if self.effort.builds_on:
            weight *= 1 - _SHARE_OF_THOROUGH
        return self.stages.under(key, weight)


@dataclass
class Cascade:
    """Runs the attacks of one effort at one budget.

    The nearest relative is AutoAttack (Croce and Hein 2020), which runs four attacks of fixed
    lengths in turn. Here short runs come first, and their results decide what is worth more.
    """

    search: Search
    effort: Effort
    stages: Stages

    def __post_init__(self) -> None:
        self.own = GradientStages(self.search, own_source(self.search.model), self.effort)
        self.stages.resume(self.search, self.own)
        self.diagnosis = Diagnosis()
        self.indirect: dict[str, list[GradientSource]] = {}

    def run_short_stages(self, examination: Examination, audited: ModelUnderAttack) -> None:
        """Run the stages before the long rounds, or all of them if those alone could mislead."""
        search, model = self.search, self.search.model
        if not model.gradient_failure:
            self._run([MARGIN])
        # A gradient that fools every image at once hides nothing, and needs no check.
        left = search.left_after.get(THOROUGH if self.effort.builds_on else MARGIN)
        if left != 0 or model.gradient_failure or model.is_random:
            self.diagnosis = examination.probed(audited, search.eps)
        draws = self.effort.draws
        self.indirect = examination.indirect_sources(model, self.diagnosis, search.eps, draws)
        names = self._stage_names()
        is_blind = model.gradient_failure or (search.without_gradient & search.still_robust).any()
        if is_blind or model.is_random or self.indirect:
            self._run(names)
        else:
            self._run([name for name in names if name in (MARGIN, TARGETED, RESTARTS)])

    def run_remaining_stages(self) -> None:
        self._run(self._stage_names())

    def _stage_names(self) -> list[str]:
        own = () if self.search.model.gradient_failure else WHITE_BOX
        if is_affordable(self.search, self.effort.enumerated_bytes):
            # It tries all that the gradient-free search would, and leaves restarts little to do.
            return [*own[:2], EXHAUSTIVE, *self.indirect]
        return [*own, *self.indirect, GRADIENT_FREE]

    def _run(self, names: list[str]) -> None:
        """Run those of these stages that have not run yet."""
        shares = _SHARES_OF_WORK
        if self.search.model.gradient_failure:  # Another stage takes the gradient stages' time.
            shares = dict.fromkeys(names, 1 - shares[GRADIENT_FREE]) | shares
        self.stages.run(names, shares, self._run_stage)

    def _run_stage(self, stage: str) -> None:
        if self.search.still_robust.any():
            self._attack(stage)
        self.search.finish(stage, THOROUGH if self.effort.builds_on else stage)

    def _attack(self, stage: str) -> None:
        if stage in WHITE_BOX:
            self.own.run(stage)
        elif stage == EXHAUSTIVE:
            enumerate_changes(self.search)
        elif stage == GRADIENT_FREE:
            self._search_without_gradients()
        elif stage == BYPASS and not self.search.model.is_random:
            self._attack_the_bypassed_copy()
        else:
            if stage == PATHS:
                self._attack_each_path_alone()
            for source in self.indirect[stage]:
                self._run_gradient_stages(self.search, source)

    def _run_gradient_stages(self, search: Search, source: GradientSource) -> None:
        stages = GradientStages(search, source, self.effort)
        for name in WHITE_BOX:
            if search.still_robust.any():
                stages.run(name)

    def _attack_the_bypassed_copy(self) -> None:
        """Attack the copy as a model of its own, which is possible because it predicts the same."""
        assert self.diagnosis.bypassed is not None
        search = self.search
        inner = Search(search.model.with_network(self.diagnosis.bypassed), search.eps, search.norm)
        inner.still_robust &= search.still_robust
        self._run_gradient_stages(inner, own_source(inner.model))
        search.offer(inner.adversarial)

    def _attack_each_path_alone(self) -> None:
        """Run PGD on each path's cross-entropy, and let the model take whichever path it likes.

        This is the single-exit attack of Hu et al. (2020). It finds the examples that are made on
        one exit and fool another, which steering towards the first would spoil.
        """
        search, model = self.search, self.search.model
        for path in self.diagnosis.paths:
            # As a plain function, a path is not steered.
            source = replace(own_source(model), surrogate=path.__call__)
            aim = replace(model.aim[search.rows()], softness=1)
            ascend_margin(search, search.rows(), _ON_EACH_PATH, source, aim)

    def _search_without_gradients(self) -> None:
        """Run a short search, which grows while it finds what the gradients missed."""
        search, effort, model = self.search, self.effort, self.search.model
        white_box, least_queries = search.margin.clone(), self._least_queries()
        rows, queries = search.rows(), effort.first_queries
        chosen = least_queries[rows] > 0
        if not model.is_random:  # On a random model, a lucky draw would pass for progress.
            count = max(round(effort.square_images * len(rows)), _LEAST_SEARCHED)
            chosen[white_box[rows].argsort(descending=True)[:count]] = True
        rows = rows[chosen]
        while len(rows):
            outdone = square_search(search, rows, queries) > white_box[rows]
            has_succeeded = not search.still_robust[rows].all()
            pays = has_succeeded or outdone.float().mean() >= _OUTDONE_SHARE
            rows = search.rows()
            if not pays or model.is_random:
                rows = rows[least_queries[rows] > queries * model.draws]
            if queries >= _MOST_QUERIES and not has_succeeded:
                break
            queries = min(_QUERY_GROWTH * queries, _MOST_QUERIES)
        if model.is_random:
            return
        if self.diagnosis.is_misleading:  # The best points hold whatever the gradient got right.
            square_search(search, search.rows(), effort.masked_queries, from_best=True)
        if self.diagnosis.bypassed:
            self._search_near_misses()

    def _least_queries(self) -> Tensor:
        """Return how many queries each image gets even if the search does not seem to pay."""
        search, masked_queries = self.search, self.effort.masked_queries
        has_bypass = self.diagnosis.bypassed is not None
        queries = torch.zeros(len(search.still_robust), dtype=torch.long)
        if search.model.gradient_failure:
            # A bypass takes the place of the missing gradient.
            return queries if has_bypass else queries.fill_(_BLIND_FACTOR * masked_queries)
        if self.diagnosis.is_wrong:
            queries.fill_(masked_queries)
        blind_queries = masked_queries if has_bypass else _BLIND_FACTOR * masked_queries
        return queries.masked_fill_(search.without_gradient, blind_queries)

    def _search_near_misses(self) -> None:
        """Search on from the points that nearly succeed, since a bypass ignores rounding."""
        search = self.search
        while len(rows := search.rows()):
            rows = rows[search.margin[rows] > _NEAR_MISS * search.model.margin[rows]]
            square_search(search, rows, self.effort.masked_queries // 2, from_best=True)
            if search.still_robust[rows].all():
                return
