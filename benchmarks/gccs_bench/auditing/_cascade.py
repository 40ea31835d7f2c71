"""The audit at one budget, from top to bottom. Each stage takes the images that are left."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ._distances import DistanceSearch
from ._sources import indirect_sources, own_source
from ._stages import Stages
from .attacks.enumeration import enumerate_changes, is_affordable
from .attacks.expectation import settle
from .attacks.gradient_source import GradientSource
from .attacks.mixing import mix_worst_points
from .attacks.model import ModelUnderAttack
from .attacks.nearest import NearestExamples
from .attacks.restarts import Restarts
from .attacks.schedule import (
    BYPASS,
    EXHAUSTIVE,
    GRADIENT_FREE,
    LONG,
    MARGIN,
    RESTARTS,
    TARGETED,
    Effort,
)
from .attacks.search import Search
from .attacks.shortcuts import Network
from .attacks.square import square_search
from .diagnosis.examination import Examination
from .diagnosis.gradient_check import Diagnosis

# The search grows to about AutoAttack's 5,000 queries while it breaks an image, or beats the
# gradients' margin on this share of them. It then starts afresh for as long as images fall.
_QUERY_GROWTH, _MOST_QUERIES, _OUTDONE_SHARE, _LEAST_SEARCHED = 4, 5120, 0.1, 20
_NEAR = 0.08  # Of the clean margin.
_SHARES_OF_WORK = {MARGIN: 0.07, TARGETED: 0.4, RESTARTS: 0.18, LONG: 0.3, GRADIENT_FREE: 0.05}

DISTANCES = "distances"
# On the progress bar, the search for smallest perturbations counts as this many budgets.
WORK_OF_DISTANCES = 4

Stage = Callable[[], None]


@dataclass
class ChunkAttack:
    """All the attacks on one chunk of images."""

    audited: ModelUnderAttack
    aimed: ModelUnderAttack
    effort: Effort
    examination: Examination
    surrogate: Network | None
    examples: Mapping[float, Mapping[str, Tensor]]
    stages: Stages

    def run(
        self, budgets: list[float], chance: Tensor | None, *, finds_distances: bool
    ) -> tuple[list[Search], dict[float, Tensor], NearestExamples | None]:
        """Return each budget's search, a random model's chances, and the nearest examples."""
        norm, searches, chances = self.examination.norm, list[Search](), {}
        for budget in sorted(set(budgets)):
            earlier = searches[-1] if searches else None
            search = Search(self.aimed, budget, norm, smaller=earlier)
            examine = partial(self.examination.probed, self.audited, budget)
            cascade = Cascade(search, self.effort, examine, self.surrogate)
            if budget > 0:
                cascade.run(self.stages.under(budget))
            else:
                examine()
            for name, images in self.examples.get(budget, {}).items():
                search.offer(images)
                search.finish(name)
            if chance is not None:
                before = earlier.worst if earlier else self.audited.x
                chances[budget] = chance = settle(search, cascade.sources(), before, chance)
            searches.append(search)
        if not finds_distances:
            return searches, chances, None
        nearest = NearestExamples(self.aimed, norm)
        diagnosis = self.examination.probed(self.audited, self.examination.budgets[0])
        DistanceSearch(nearest, self.effort, diagnosis, self.surrogate).run(
            self.stages.under(DISTANCES, WORK_OF_DISTANCES)
        )
        for search in searches:
            nearest.offer(search.worst, ~search.still_robust)
        nearest.tighten()
        nearest.confirm()
        for search in searches:
            within = norm.with_rounding(search.eps, nearest.points[0].numel())
            search.offer(nearest.points, nearest.distances <= within)
            search.finish(DISTANCES)
        return searches, chances, nearest


@dataclass
class Cascade:
    search: Search
    effort: Effort
    examine: Callable[[], Diagnosis]
    surrogate: Network | None

    def __post_init__(self) -> None:
        self.diagnosis = Diagnosis()

    def run(self, stages: Stages) -> None:
        search, model = self.search, self.search.model
        restarts = Restarts(search, own_source(model), self.effort)
        stages.resume(search, restarts)

        def run(name: str, stage: Stage) -> None:
            in_their_place = 1 - _SHARES_OF_WORK[GRADIENT_FREE] if model.gradient_failure else 0
            share = _SHARES_OF_WORK.get(name, in_their_place)
            stages.run(name, partial(self._finished, name, stage), share)

        own = {} if model.gradient_failure else _gradient_stages(restarts)
        if own:
            run(MARGIN, own.pop(MARGIN))
        # If plain gradients break every image, they cannot be hiding anything.
        if search.left_after.get(MARGIN, 1) or model.is_random:
            self.diagnosis = self.examine()
        indirect: dict[str, Stage] = {
            name: partial(self._follow, search, sources)
            for name, sources in self._indirect().items()
        }
        if BYPASS in indirect and not model.is_random:
            indirect[BYPASS] = self._attack_the_copy
        if is_affordable(search, self.effort.enumerated_bytes):
            # It tries all that the gradient-free search would, and leaves long runs little to do.
            later = {TARGETED: own[TARGETED]} if own else {}
            later |= {EXHAUSTIVE: partial(enumerate_changes, search), **indirect}
        else:
            later = {**own, **indirect, GRADIENT_FREE: self._gradient_free}
        for name, stage in later.items():
            run(name, stage)

    def sources(self) -> list[GradientSource]:
        """The model's own gradient, if it has one, and the ways around it."""
        model = self.search.model
        own = [] if model.gradient_failure else [own_source(model)]
        return own + [source for sources in self._indirect().values() for source in sources]

    def _indirect(self) -> dict[str, list[GradientSource]]:
        search, draws = self.search, self.effort.draws
        return indirect_sources(
            search.model, self.diagnosis, self.surrogate, search.norm, search.eps, draws
        )

    def _finished(self, name: str, stage: Stage) -> None:
        if self.search.still_robust.any():
            stage()
        self.search.finish(name)

    def _follow(self, search: Search, sources: list[GradientSource]) -> None:
        """All the gradient stages again, with each of these gradients."""
        for source in sources:
            for stage in _gradient_stages(Restarts(search, source, self.effort)).values():
                if search.still_robust.any():
                    stage()

    def _attack_the_copy(self) -> None:
        """It predicts as the model does, so its own outputs can steer the whole search."""
        assert self.diagnosis.bypassed is not None
        search = self.search
        inner = Search(search.model.with_network(self.diagnosis.bypassed), search.eps, search.norm)
        inner.still_robust &= search.still_robust
        self._follow(inner, [own_source(inner.model)])
        search.offer(inner.worst)

    def _gradient_free(self) -> None:
        """A short search that grows while it finds what the gradients missed."""
        search, effort = self.search, self.effort
        white_box, rows, queries = search.margin.clone(), search.rows(), effort.first_queries
        blind = search.without_gradient | bool(search.model.gradient_failure)
        least = (blind | self.diagnosis.is_wrong) * effort.masked_queries
        if self.diagnosis.bypassed and search.model.gradient_failure:
            least = torch.zeros_like(least)  # The copy's gradient took the place of a missing one.
        elif not self.diagnosis.bypassed:
            least = least.maximum(blind * 4 * effort.masked_queries)
        sample = max(round(effort.square_images * len(rows)), _LEAST_SEARCHED)
        chosen = least[rows] > 0
        # On a random model, a lucky draw would pass for progress.
        chosen[white_box[rows].argsort(descending=True)[:sample]] |= not search.model.is_random
        rows = rows[chosen]
        while len(rows):
            outdone = square_search(search, rows, queries) > white_box[rows]
            has_broken = not search.still_robust[rows].all()
            pays = has_broken or outdone.float().mean() >= _OUTDONE_SHARE
            rows = search.rows()
            if not pays or search.model.is_random:
                rows = rows[least[rows] > queries * search.model.draws]
            if queries >= _MOST_QUERIES and not has_broken:
                break
            queries = min(_QUERY_GROWTH * queries, _MOST_QUERIES)
        if search.model.is_random:
            return
        if self.diagnosis.is_misleading:  # What is right in the gradient has been used there.
            square_search(search, search.rows(), effort.masked_queries, from_worst=True)
        if self.diagnosis.bypassed:
            self._search_near_misses()

    def _search_near_misses(self) -> None:
        """A gradient that bypasses a model's steps cannot pick the last of them."""
        search = self.search
        while len(rows := search.rows()):
            rows = rows[search.margin[rows] > _NEAR * search.model.margin[rows]]
            square_search(search, rows, self.effort.masked_queries // 2, from_worst=True)
            if search.still_robust[rows].all():
                return


def _gradient_stages(restarts: Restarts) -> dict[str, Stage]:
    def long() -> None:
        restarts.run_long_rounds()
        if restarts.search.model.aim.is_targeted:
            mix_worst_points(restarts.search, restarts.plain_source)

    return {
        MARGIN: restarts.try_the_best_class,
        TARGETED: restarts.try_each_class,
        RESTARTS: restarts.run_short_rounds,
        LONG: long,
    }
