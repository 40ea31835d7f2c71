"""The order of the attacks that find each image's smallest perturbation."""

from dataclasses import dataclass

from .attacks.gradient import GradientSource, own_source
from .attacks.gradient_free import square_search
from .attacks.minimum_norm import MinimumNormAttack
from .attacks.schedule import BYPASS, EACH_CLASS, GRADIENT_FREE, REFINING, RESTARTS, Effort
from .attacks.search import NearestExamples, Search
from .diagnosis import Diagnosis
from .stages import Stages

_SCALE, _BISECTION = "scale", "bisection"
# The progress bar assumes that the stages take these shares of the time.
_SHARES_OF_WORK = {_SCALE: 0.1, EACH_CLASS: 0.35, RESTARTS: 0.15, REFINING: 0.4}
# The gradient-free search tries this many budgets, each twice the last. The largest is the
# distance from a black image to a white one.
_BUDGETS = 9


@dataclass
class DistanceSearch:
    """Gives every image short runs, and then ever longer rounds until its distance converges.

    Attributes:
        own: The attack with the model's own gradient. A higher effort goes on with the same one.
        indirect: The ways around that gradient, by the names of their stages.
    """

    own: MinimumNormAttack
    effort: Effort
    diagnosis: Diagnosis
    indirect: dict[str, list[GradientSource]]

    def run(self, stages: Stages) -> None:
        """Run the effort's stages. An effort that builds on another must be run after it."""
        nearest, model = self.own.nearest, self.own.model
        stages.resume(nearest, self.own)
        if self.effort.builds_on:  # A higher effort gives its longer rounds to every image.
            self.own.has_converged.fill_(value=False)
        if not model.gradient_failure:
            first = [] if self.effort.builds_on else [_SCALE]
            stages.run([*first, EACH_CLASS, RESTARTS], _SHARES_OF_WORK, self._attack)
        has_all = nearest.distances[model.is_open].isfinite().all()
        if self.effort.stops_early and has_all and not self.indirect:
            return
        own = [] if model.gradient_failure else [REFINING]
        stages.run([*own, *self.indirect, GRADIENT_FREE, _BISECTION], _SHARES_OF_WORK, self._attack)

    def _attack(self, stage: str) -> None:
        nearest, rounds = self.own.nearest, self.effort.distances
        if stage == _SCALE:
            self.own.estimate_scale()
            if not self.indirect:  # With a misleading gradient, agreement proves nothing.
                self.own.finish_small_distances()
        elif stage in rounds:
            self.own.run_round(stage, rounds[stage])
        elif stage == GRADIENT_FREE:
            self._search_without_gradients()
        elif stage == _BISECTION:
            nearest.tighten(self.own.rows())
        elif (
            stage == BYPASS
        ):  # The copy predicts the same, so it is attacked as a model of its own.
            assert self.diagnosis.bypassed is not None
            model = nearest.model.with_network(self.diagnosis.bypassed)
            inner = NearestExamples(model, nearest.norm)
            MinimumNormAttack(inner, own_source(model)).run_all(rounds)
            nearest.offer(inner.points, inner.distances.isfinite())
        else:
            for source in self.indirect[stage]:
                MinimumNormAttack(nearest, source).run_all(rounds)

    def _search_without_gradients(self) -> None:
        """Search at doubling budgets, where gradients found no example or are misleading."""
        nearest, model, norm = self.own.nearest, self.own.model, self.own.norm
        wanted = model.is_open & (nearest.distances.isinf() | self.diagnosis.is_misleading)
        budgets = {norm.scaled(self.own.diameter, 2**-halvings) for halvings in range(_BUDGETS)}
        for eps in sorted(budgets):
            if not (wanted := wanted & (nearest.distances > eps)).any():
                return
            search = Search(model, eps, norm)
            square_search(search, wanted.nonzero().squeeze(1), self.effort.masked_queries // 4)
            nearest.offer(search.adversarial, ~search.still_robust)
