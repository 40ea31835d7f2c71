"""The order of the attacks that find each image's smallest perturbation."""

from dataclasses import dataclass

from .attacks.gradient import GradientSource, own_source
from .attacks.gradient_free import square_search
from .attacks.minimum_norm import MinimumNormAttack
from .attacks.model import Network
from .attacks.schedule import BYPASS, EACH_CLASS, GRADIENT_FREE, REFINING, RESTARTS, Effort
from .attacks.search import NearestExamples, Search
from .diagnosis import Diagnosis
from .stages import Stages
from .surrogates import indirect_sources

_SCALE, _BISECTION = "scale", "bisection"
# The progress bar assumes that the stages take these shares of the time.
_SHARES_OF_WORK = {_SCALE: 0.1, EACH_CLASS: 0.35, RESTARTS: 0.15, REFINING: 0.4}
# The gradient-free search tries this many budgets, each twice the last. The largest is the
# distance from a black image to a white one.
_BUDGETS = 9


@dataclass
class DistanceSearch:
    """Gives every image short runs, and then ever longer rounds until its distance converges."""

    nearest: NearestExamples
    diagnosis: Diagnosis
    surrogate: Network | None

    def __post_init__(self) -> None:
        self.own = MinimumNormAttack(self.nearest, own_source(self.nearest.model))

    def run(self, effort: Effort, stages: Stages) -> None:
        """Run one effort's stages. An effort that builds on another must be run after it."""
        nearest, model = self.nearest, self.nearest.model
        stages.resume(nearest, self.own)
        if effort.builds_on:  # A higher effort gives its longer rounds to every image.
            self.own.has_converged.fill_(value=False)
        if not model.gradient_failure:
            first = [] if effort.builds_on else [_SCALE]
            self._run([*first, EACH_CLASS, RESTARTS], effort, stages)
        has_all = nearest.distances[model.is_open].isfinite().all()
        indirect = self._indirect(effort)
        if effort.stops_early and has_all and not indirect:
            return
        own = [] if model.gradient_failure else [REFINING]
        self._run([*own, *indirect, GRADIENT_FREE, _BISECTION], effort, stages)

    def _indirect(self, effort: Effort) -> dict[str, list[GradientSource]]:
        model, norm = self.nearest.model, self.nearest.norm
        return indirect_sources(model, self.diagnosis, self.surrogate, norm, 0, effort.draws)

    def _run(self, names: list[str], effort: Effort, stages: Stages) -> None:
        for name in names:
            share = _SHARES_OF_WORK.get(name, 0)
            if not stages.skips(name, share):
                with stages.running(name, share):
                    self._attack(name, effort)

    def _attack(self, stage: str, effort: Effort) -> None:
        nearest = self.nearest
        if stage == _SCALE:
            self.own.estimate_scale()
            if not self._indirect(effort):  # With a misleading gradient, agreement proves nothing.
                self.own.finish_small_distances()
        elif stage in effort.distances:
            self.own.run_round(stage, effort.distances[stage])
        elif stage == GRADIENT_FREE:
            self._search_without_gradients(effort)
        elif stage == _BISECTION:
            nearest.tighten(self.own.rows())
        elif stage == BYPASS:
            self._attack_the_bypassed_copy(effort)
        else:
            for source in self._indirect(effort)[stage]:
                MinimumNormAttack(nearest, source).run_all(effort.distances)

    def _attack_the_bypassed_copy(self, effort: Effort) -> None:
        assert self.diagnosis.bypassed is not None
        model = self.nearest.model.with_network(self.diagnosis.bypassed)
        inner = NearestExamples(model, self.nearest.norm)
        MinimumNormAttack(inner, own_source(model)).run_all(effort.distances)
        self.nearest.offer(inner.points, inner.distances.isfinite())

    def _search_without_gradients(self, effort: Effort) -> None:
        """Search at doubling budgets, where gradients found no example or are misleading."""
        nearest, model, norm = self.nearest, self.nearest.model, self.nearest.norm
        wanted = model.is_open & (nearest.distances.isinf() | self.diagnosis.is_misleading)
        diameter = norm.diameter(model.x[0].numel())
        for eps in sorted({norm.scaled(diameter, 2**-halvings) for halvings in range(_BUDGETS)}):
            if not (wanted := wanted & (nearest.distances > eps)).any():
                return
            search = Search(model, eps, norm)
            square_search(search, wanted.nonzero().squeeze(1), effort.masked_queries // 4)
            nearest.offer(search.adversarial, ~search.still_robust)
