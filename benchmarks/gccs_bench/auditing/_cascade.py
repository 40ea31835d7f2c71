"""The order of the attacks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from ._sources import indirect_sources, own_source
from ._stages import Stages
from .attacks.enumeration import enumerate_changes, is_affordable
from .attacks.gradient import ascend_margin
from .attacks.gradient_source import GradientSource
from .attacks.mixing import MIXED_AT_ONCE, best_mixture
from .attacks.pairs import ImageClassPairs
from .attacks.polishing import polish
from .attacks.schedule import BYPASS, EXHAUSTIVE, GRADIENT_FREE, MARGIN, TARGETED, WHITE_BOX, Effort
from .attacks.search import Search
from .attacks.smoothing import Network
from .attacks.square import square_search
from .diagnosis.gradient_check import Diagnosis

_PROBES, _FEW = 8, 50
# The search grows to about AutoAttack's 5,000 queries while it breaks an image, or beats the
# gradients' margin on this share of them.
_QUERY_GROWTH, _MOST_QUERIES, _OUTDONE_SHARE, _LEAST_SEARCHED = 4, 5120, 0.1, 20
_SHARES_OF_WORK = dict(zip((*WHITE_BOX, GRADIENT_FREE), (0.07, 0.33, 0.2, 0.3, 0.1), strict=True))
_SHARE_OF_GRADIENTS = 1 - _SHARES_OF_WORK[GRADIENT_FREE]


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
        pairs = ImageClassPairs(search, own_source(model))
        stages.resume(search, pairs)

        def run(name: str, stage: Callable[[], None]) -> None:
            share = _SHARES_OF_WORK.get(name, _SHARE_OF_GRADIENTS if model.gradient_failure else 0)
            stages.run(name, partial(self._finished, name, stage), share)

        own = {} if model.gradient_failure else self._gradient_stages(pairs)
        if own:
            run(MARGIN, own.pop(MARGIN))
        # If plain gradients break every image, they cannot be hiding anything.
        if search.left_after.get(MARGIN, 1) or model.is_random:
            self.diagnosis = self.examine()
        if is_affordable(search, self.effort.enumerated_bytes):
            # It tries all that the gradient-free search would, and leaves long runs little to do.
            later = {TARGETED: own[TARGETED]} if own else {}
            later[EXHAUSTIVE] = partial(enumerate_changes, search)
            later |= self._indirect_stages()
        else:
            later = own | self._indirect_stages() | {GRADIENT_FREE: self._gradient_free}
        for name, stage in later.items():
            run(name, stage)

    def sources(self) -> list[GradientSource]:
        """The model's own gradient, if it has one, and the ways around it."""
        model = self.search.model
        return [
            *([] if model.gradient_failure else [own_source(model)]),
            *self._indirect().values(),
        ]

    def _indirect(self) -> dict[str, GradientSource]:
        search, draws = self.search, self.effort.draws
        return indirect_sources(
            search.model, self.diagnosis, self.surrogate, search.norm, search.eps, draws
        )

    def _finished(self, name: str, stage: Callable[[], None]) -> None:
        if self.search.still_robust.any():
            stage()
        self.search.finish(name)

    def _indirect_stages(self) -> dict[str, Callable[[], None]]:
        stages: dict[str, Callable[[], None]] = {
            name: partial(self._all_gradient_stages, source)
            for name, source in self._indirect().items()
        }
        if BYPASS in stages and not self.search.model.is_random:
            stages[BYPASS] = self._attack_the_copy
        return stages

    def _gradient_stages(self, pairs: ImageClassPairs) -> dict[str, Callable[[], None]]:
        stages = self._margin, self._targeted, self._restarts, self._long
        return {name: partial(stage, pairs) for name, stage in zip(WHITE_BOX, stages, strict=True)}

    def _all_gradient_stages(self, source: GradientSource) -> None:
        for stage in self._gradient_stages(ImageClassPairs(self.search, source)).values():
            if self.search.still_robust.any():
                stage()

    def _attack_the_copy(self) -> None:
        """It predicts as the model does, so its own outputs can steer the whole search."""
        assert self.diagnosis.bypassed is not None
        search = self.search
        inner = Search(search.model.with_network(self.diagnosis.bypassed), search.eps, search.norm)
        inner.still_robust &= search.still_robust
        Cascade(inner, self.effort, Diagnosis, None)._all_gradient_stages(own_source(inner.model))
        search.offer(inner.worst)

    def _margin(self, pairs: ImageClassPairs) -> None:
        ascend_margin(
            self.search, self.search.rows(), self.effort.margin, source=pairs.plain_source
        )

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
        search, idle, at_first = self.search, 0, len(self.search.rows())
        # A small audit is cheap anyway, and its few images may all be hard.
        most_steps = pairs.earlier_steps + self.effort.most_steps * max(len(search.worst), _FEW)
        for number, planned in enumerate(self.effort.long):
            before = len(self.search.rows())
            pairs.restart_closest(planned, probes=0 if number else _PROBES)
            idle = idle + 1 if len(self.search.rows()) == before else 0
            if idle == self.effort.idle_rounds:
                break
        if search.model.is_random:  # Its luck would pass for progress.
            return
        fallen = at_first - len(search.rows())
        polish(search, pairs.source, self.effort.polishing, most_steps, fallen)
        if search.model.aim.is_targeted and search.still_robust.any():
            self._mix(pairs.plain_source)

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
