"""The audit at one budget, from top to bottom. Each stage takes the images that are left."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ._sources import indirect_sources, own_source
from ._stages import Stages
from .attacks.enumeration import enumerate_changes, is_affordable
from .attacks.gradient_source import GradientSource
from .attacks.mixing import MIXED_AT_ONCE, best_mixture
from .attacks.restarts import Restarts
from .attacks.schedule import EXHAUSTIVE, GRADIENT_FREE, LONG, MARGIN, RESTARTS, TARGETED, Effort
from .attacks.search import Search
from .attacks.shortcuts import Network
from .attacks.square import square_search
from .diagnosis.gradient_check import Diagnosis

# The search grows to about AutoAttack's 5,000 queries while it breaks an image, or beats the
# gradients' margin on this share of them.
_QUERY_GROWTH, _MOST_QUERIES, _OUTDONE_SHARE, _LEAST_SEARCHED = 4, 5120, 0.1, 20
_SHARES_OF_WORK = {MARGIN: 0.07, TARGETED: 0.4, RESTARTS: 0.18, LONG: 0.3, GRADIENT_FREE: 0.05}

Stage = Callable[[], None]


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

        own = {} if model.gradient_failure else self._gradient_stages(restarts)
        if own:
            run(MARGIN, own.pop(MARGIN))
        # If plain gradients break every image, they cannot be hiding anything.
        if search.left_after.get(MARGIN, 1) or model.is_random:
            self.diagnosis = self.examine()
        indirect = {
            name: partial(self._follow, sources) for name, sources in self._indirect().items()
        }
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

    def _gradient_stages(self, restarts: Restarts) -> dict[str, Stage]:
        def long() -> None:
            restarts.run_long_rounds()
            if self.search.model.aim.is_targeted and self.search.still_robust.any():
                self._mix(restarts.plain_source)

        return {
            MARGIN: restarts.try_the_best_class,
            TARGETED: restarts.try_each_class,
            RESTARTS: restarts.run_short_rounds,
            LONG: long,
        }

    def _follow(self, sources: list[GradientSource]) -> None:
        """All the gradient stages again, with each of these gradients."""
        for source in sources:
            for stage in self._gradient_stages(Restarts(self.search, source, self.effort)).values():
                if self.search.still_robust.any():
                    stage()

    def _mix(self, source: GradientSource) -> None:
        search = self.search
        for rows in search.rows().split(MIXED_AT_ONCE):
            start, aim = search.on_device(search.worst, rows), search.model.aim[rows]
            points = best_mixture(source, search.ball(rows), start, aim)
            search.record(rows, points, search.model.scores(points))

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
        while len(rows) and queries <= _MOST_QUERIES:
            outdone = square_search(search, rows, queries) > white_box[rows]
            pays = not search.still_robust[rows].all() or outdone.float().mean() >= _OUTDONE_SHARE
            rows = search.rows()
            if not pays or search.model.is_random:
                rows = rows[least[rows] > queries * search.model.draws]
            queries *= _QUERY_GROWTH
        if self.diagnosis.is_misleading and not search.model.is_random:
            # What is right in the gradient has already been used there.
            square_search(search, search.rows(), effort.masked_queries, from_worst=True)
