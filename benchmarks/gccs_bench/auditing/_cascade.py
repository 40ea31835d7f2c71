"""The order of the attacks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..progress import track
from .attacking.gradient import ascend_margin
from .attacking.gradient_source import GradientSource
from .attacking.pairs import ImageClassPairs
from .attacking.schedule import AVERAGED, BYPASS, GRADIENT_FREE, TRANSFER, WHITE_BOX, Effort
from .attacking.search import Search
from .attacking.smoothing import Network
from .attacking.square import square_search
from .diagnosing.gradient_check import Diagnosis

_PROBES = 8
_BLUR = 0.25  # Of the change that the budget allows in every value at once.
# The search grows to about AutoAttack's 5,000 queries while it breaks an image, or beats the
# gradients' margin on this share of them.
_QUERY_GROWTH, _MOST_QUERIES, _OUTDONE_SHARE, _LEAST_SEARCHED = 4, 5120, 0.1, 20


@dataclass
class Cascade:
    search: Search
    effort: Effort
    diagnosis: Diagnosis
    surrogate: Network | None

    def run(self) -> None:
        for name, stage in track(list(self._stages().items()), "Audit"):
            stage()
            self.search.finish(name)

    def sources(self) -> dict[str, GradientSource]:
        """The model's own gradient, if it has one, and the ways around it."""
        model, diagnosis = self.search.model, self.diagnosis
        own = GradientSource(model, draws=model.draws)
        sources = {} if model.gradient_failure else {"own": own}
        if self.surrogate:
            sources[TRANSFER] = replace(own, stand_in=self.surrogate)
        if diagnosis.bypassed:
            sources[BYPASS] = replace(own, stand_in=diagnosis.bypassed)
        if diagnosis.needs_averaging:
            even = self.search.norm.spread_evenly(self.search.eps, model.x[0].numel())
            blur = max(_BLUR * even, diagnosis.step)
            sources[AVERAGED] = replace(
                sources.get(BYPASS, own), draws=self.effort.draws, blur=blur
            )
        return sources

    def _stages(self) -> dict[str, Callable[[], None]]:
        sources, stages = self.sources(), {}
        if own := sources.pop("own", None):
            stages = self._gradient_stages(own)
        for name, source in sources.items():
            stages[name] = partial(self._all_gradient_stages, source)
        return stages | {GRADIENT_FREE: self._gradient_free}

    def _gradient_stages(self, source: GradientSource) -> dict[str, Callable[[], None]]:
        pairs = ImageClassPairs(self.search, source.smoothed_for(self.search))
        stages = self._margin, self._targeted, self._restarts, self._long
        return {name: partial(stage, pairs) for name, stage in zip(WHITE_BOX, stages, strict=True)}

    def _all_gradient_stages(self, source: GradientSource) -> None:
        for stage in self._gradient_stages(source).values():
            stage()

    def _margin(self, pairs: ImageClassPairs) -> None:
        ascend_margin(self.search, self.search.rows(), self.effort.margin, source=pairs.source)

    def _targeted(self, pairs: ImageClassPairs) -> None:
        """A few steps towards each near competing class, to learn which are worth more."""
        search, effort = self.search, self.effort
        for group in torch.arange(search.model.competitors.shape[1]).split(
            effort.competitors_at_once
        ):
            before = search.rows()
            ranks, rows = torch.cartesian_prod(group, before).T
            pairs.attack(rows, ranks, effort.targeted)
            if len(search.rows()) == len(before):
                break  # These competing classes broke nothing, so farther ones are unlikely to.

    def _restarts(self, pairs: ImageClassPairs) -> None:
        for planned in self.effort.restarts:
            pairs.restart_closest(planned)

    def _long(self, pairs: ImageClassPairs) -> None:
        idle = 0
        for number, planned in enumerate(self.effort.long):
            before = len(self.search.rows())
            pairs.restart_closest(planned, probes=0 if number else _PROBES)
            idle = idle + 1 if len(self.search.rows()) == before else 0
            if idle == self.effort.idle_rounds:
                return

    def _gradient_free(self) -> None:
        """A short search that grows while it finds what the gradients missed."""
        search, effort = self.search, self.effort
        white_box, rows, queries = search.margin.clone(), search.rows(), effort.first_queries
        blind = search.without_gradient | bool(search.model.gradient_failure)
        least = (blind | self.diagnosis.is_wrong) * effort.masked_queries
        if not self.diagnosis.bypassed:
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
        if self.diagnosis.is_wrong and not search.model.is_random:
            # What is right in the gradient has already been used there.
            square_search(search, search.rows(), effort.masked_queries, from_worst=True)
