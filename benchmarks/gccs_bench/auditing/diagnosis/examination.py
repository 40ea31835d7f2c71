"""What is known about a model's gradients. They are probed only once the answer matters."""

from collections.abc import Iterator
from dataclasses import dataclass

from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.norms import Linf, Norm

from ...measures import WarningRecord
from ..attacks.gradient import ascend_margin
from ..attacks.gradient_source import own_source
from ..attacks.model import ModelUnderAttack
from ..attacks.schedule import StepSchedule
from ..attacks.search import Search
from .advice import Advice
from .gradient_check import Diagnosis, diagnose
from .warnings import model_warnings

# This many images are attacked with no limit on the perturbation. If more than this share of them
# withstand that, the gradients mislead.
_UNBOUNDED_IMAGES, _UNBOUNDED_SHARE = 16, 0.1
# No one step size suits every model, so each image gets up to three runs.
_UNBOUNDED_RUNS = [StepSchedule(20, first_step) for first_step in (0.25, 1.0, 0.1)]


@dataclass
class Examination:
    """The diagnosis of a model's gradient at each budget, and the warnings that follow from it."""

    norm: Norm
    budgets: list[float]
    seed: int
    has_surrogate: bool
    advice: Advice

    def __post_init__(self) -> None:
        self.remedy = "" if self.has_surrogate else f" {self.advice.on_gradients}"
        self.diagnoses: dict[float, Diagnosis] = {}
        self.warnings: list[WarningRecord] = []

    def glance_at(self, model: ModelUnderAttack) -> None:
        """Collect the warnings that need no probe."""
        self.warnings = list(model_warnings(model, Diagnosis(), self.has_surrogate, self.remedy))

    def probed(self, model: ModelUnderAttack, budget: float) -> Diagnosis:
        """Return the diagnosis at this budget. The first call probes the model for all of them."""
        if not self.diagnoses:
            with seeded(self.seed, model.device):
                found = model.batch.retry(lambda: diagnose(model, self.norm, self.budgets))
                self.warnings = [
                    *model_warnings(model, found[self.budgets[0]], self.has_surrogate, self.remedy),
                    *self._unbounded_warnings(model),
                ]
            self.diagnoses = found
        return self.diagnoses[budget]

    def so_far(self, budget: float) -> Diagnosis:
        return self.diagnoses.get(budget, Diagnosis())

    def _unbounded_warnings(self, model: ModelUnderAttack) -> Iterator[WarningRecord]:
        """Run the sanity check of Carlini et al. (2019): an unbounded attack must succeed."""
        if model.gradient_failure:
            return
        search = Search(model, Linf.largest_eps, Linf())
        sample, source = search.rows()[:_UNBOUNDED_IMAGES], own_source(model)
        for number, schedule in enumerate(_UNBOUNDED_RUNS):
            if number == 1 and search.still_robust[sample].any():
                source = source.smoothed_for(search.norm, search.eps)
            ascend_margin(search, sample, schedule, source)
        left = int(search.still_robust[sample].sum())
        if left > _UNBOUNDED_SHARE * len(sample):
            yield WarningRecord(
                "unbounded eps",
                f"{left} of {len(sample)} images (threshold {_UNBOUNDED_SHARE:.0%}) "
                "withstood gradient attacks that could change every pixel at will. The gradients "
                f"mislead.{self.remedy}",
            )
