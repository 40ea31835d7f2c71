"""What is known about a model's gradients. They are probed only once the answer matters."""

from dataclasses import dataclass

from gccs_adapters.guard import seeded
from gccs_plugin.threat_models.norms import Norm

from ...measures import WarningRecord
from ..attacks.model import ModelUnderAttack
from .advice import Advice
from .gradient_check import Diagnosis, diagnose
from .warnings import model_warnings, unbounded_warnings


@dataclass
class Examination:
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
        self.warnings = list(model_warnings(model, Diagnosis(), self.has_surrogate, self.remedy))

    def probed(self, model: ModelUnderAttack, budget: float) -> Diagnosis:
        if not self.diagnoses:
            with seeded(self.seed, model.device):
                found = model.within_memory(lambda: diagnose(model, self.norm, self.budgets))
                self.warnings = [
                    *model_warnings(model, found[self.budgets[0]], self.has_surrogate, self.remedy),
                    *unbounded_warnings(model, self.remedy),
                ]
            self.diagnoses = found
        return self.diagnoses[budget]

    def so_far(self, budget: float) -> Diagnosis:
        return self.diagnoses.get(budget, Diagnosis())
