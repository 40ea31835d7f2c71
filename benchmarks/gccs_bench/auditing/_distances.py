"""The order of the attacks that find each image's smallest perturbation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ._sources import indirect_sources, own_source
from ._stages import Stages
from .attacks.gradient_source import GradientSource
from .attacks.nearest import NearestExamples
from .attacks.schedule import BYPASS, GRADIENT_FREE, Effort
from .attacks.search import Search
from .attacks.shortcuts import Network
from .attacks.shrinking import ShrinkingBalls
from .attacks.square import square_search
from .diagnosis.gradient_check import Diagnosis

_SHARES_OF_WORK = {"scale": 0.04, "each class": 0.38, "restarts": 0.31, "refining": 0.27}
_HALVINGS = 9  # Of the budget of the gradient-free search, from the distance of black and white.


@dataclass
class DistanceSearch:
    nearest: NearestExamples
    effort: Effort
    diagnosis: Diagnosis
    surrogate: Network | None

    def run(self, stages: Stages) -> None:
        nearest, model = self.nearest, self.nearest.model
        balls = ShrinkingBalls(nearest, own_source(model))
        stages.resume(nearest, balls)
        if not model.gradient_failure:
            for name, stage in self._rounds(balls).items():
                stages.run(name, stage, _SHARES_OF_WORK[name])
        sources = indirect_sources(
            model, self.diagnosis, self.surrogate, nearest.norm, 0, self.effort.draws
        )
        for name, others in sources.items():
            other = partial(self._all_rounds, nearest, others)
            stages.run(name, self._search_the_copy if name == BYPASS else other)
        stages.run(GRADIENT_FREE, self._gradient_free)

    def _rounds(self, balls: ShrinkingBalls) -> dict[str, Callable[[], None]]:
        planned = self.effort.distances
        rounds = (
            partial(balls.estimate_scale, planned.scale),
            partial(balls.try_each_class, planned.each_class),
            partial(balls.restart_nearest_classes, planned.restarts),
            partial(balls.refine, planned.refining),
        )
        return dict(zip(_SHARES_OF_WORK, rounds, strict=True))

    def _all_rounds(self, nearest: NearestExamples, sources: list[GradientSource]) -> None:
        for source in sources:
            for stage in self._rounds(ShrinkingBalls(nearest, source)).values():
                stage()

    def _search_the_copy(self) -> None:
        assert self.diagnosis.bypassed is not None
        model = self.nearest.model.with_network(self.diagnosis.bypassed)
        inner = NearestExamples(model, self.nearest.norm)
        self._all_rounds(inner, [own_source(model)])
        self.nearest.offer(inner.points, inner.distances.isfinite())

    def _gradient_free(self) -> None:
        """At doubling budgets, for the images that gradients left without an example or misled."""
        nearest, model, norm = self.nearest, self.nearest.model, self.nearest.norm
        wanted = model.is_open & (nearest.distances.isinf() | self.diagnosis.is_misleading)
        diameter = norm.diameter(model.x[0].numel())
        for eps in sorted({norm.scaled(diameter, 2**-at) for at in range(_HALVINGS)}):
            if not (wanted := wanted & (nearest.distances > eps)).any():
                return
            search = Search(model, eps, norm)
            square_search(search, wanted.nonzero().squeeze(1), self.effort.masked_queries // 4)
            nearest.offer(search.worst, ~search.still_robust)
