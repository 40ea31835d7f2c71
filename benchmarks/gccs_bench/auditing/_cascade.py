"""The order of the attacks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ..progress import track
from ._diagnosis import Diagnosis
from ._gradient import ascend_margin
from ._guide import Guide
from ._pairs import Pairs
from ._schedule import Effort
from ._search import Search
from ._smoothing import Network
from ._square import square_search

LONG = "long"
WHITE_BOX = ("margin", "targeted", "restarts", LONG)
TRANSFER, BYPASS, AVERAGED, GRADIENT_FREE = "transfer", "bypass", "averaged", "square"
DETOURS = (TRANSFER, BYPASS, AVERAGED, GRADIENT_FREE)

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

    def guides(self) -> dict[str, Guide]:
        """The model's own gradient, if it has one, and the ways around it."""
        model, diagnosis = self.search.model, self.diagnosis
        own = Guide(model, draws=model.draws)
        guides = {} if model.gradient_failure else {"own": own}
        if self.surrogate:
            guides[TRANSFER] = replace(own, stand_in=self.surrogate)
        if diagnosis.bypassed:
            guides[BYPASS] = replace(own, stand_in=diagnosis.bypassed)
        if diagnosis.needs_averaging:
            even = self.search.norm.spread_evenly(self.search.eps, model.x[0].numel())
            blur = max(_BLUR * even, diagnosis.step)
            guides[AVERAGED] = replace(guides.get(BYPASS, own), draws=self.effort.draws, blur=blur)
        return guides

    def _stages(self) -> dict[str, Callable[[], None]]:
        guides, stages = self.guides(), {}
        if own := guides.pop("own", None):
            stages = self._following(own)
        for name, guide in guides.items():
            stages[name] = partial(self._detour, guide)
        return stages | {GRADIENT_FREE: self._gradient_free}

    def _following(self, guide: Guide) -> dict[str, Callable[[], None]]:
        pairs = Pairs(self.search, guide.smoothed_for(self.search))
        stages = self._margin, self._targeted, self._restarts, self._long
        return {name: partial(stage, pairs) for name, stage in zip(WHITE_BOX, stages, strict=True)}

    def _detour(self, guide: Guide) -> None:
        for stage in self._following(guide).values():
            stage()

    def _margin(self, pairs: Pairs) -> None:
        ascend_margin(self.search, self.search.rows(), self.effort.margin, guide=pairs.guide)

    def _targeted(self, pairs: Pairs) -> None:
        """A few steps towards each near rival, to learn which are worth more."""
        search, effort = self.search, self.effort
        for group in torch.arange(search.model.rivals.shape[1]).split(effort.rivals_at_once):
            before = search.rows()
            ranks, rows = torch.cartesian_prod(group, before).T
            pairs.attack(rows, ranks, effort.targeted)
            if len(search.rows()) == len(before):
                break  # These rivals broke nothing, so farther ones are unlikely to.

    def _restarts(self, pairs: Pairs) -> None:
        for planned in self.effort.restarts:
            pairs.race(planned)

    def _long(self, pairs: Pairs) -> None:
        idle = 0
        for number, planned in enumerate(self.effort.long):
            before = len(self.search.rows())
            pairs.race(planned, probes=0 if number else _PROBES)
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
            pays = not search.standing[rows].all() or outdone.float().mean() >= _OUTDONE_SHARE
            rows = search.rows()
            if not pays or search.model.is_random:
                rows = rows[least[rows] > queries * search.model.draws]
            queries *= _QUERY_GROWTH
        if self.diagnosis.is_wrong and not search.model.is_random:
            # What is right in the gradient has already been used there.
            square_search(search, search.rows(), effort.masked_queries, from_worst=True)
