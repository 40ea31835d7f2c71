"""A view of a report at one budget, which lets the page treat every kind of audit alike."""

import math
from dataclasses import dataclass

from torch import Tensor

from ...measures import budget_text
from .distances import DistanceReport
from .gallery import class_name
from .report import AuditReport, Report


@dataclass(frozen=True, eq=False)
class Outcome:
    """Says which images are safe before and after the attack.

    An image is safe while it is classified correctly or, in a targeted audit, not as its target.
    Each tensor has a 0 or 1 for each image, or else the chance of that under a random model.
    """

    report: Report
    eps: float
    budget: str  # The budget as it is written.
    right: Tensor
    safe_after: Tensor

    @classmethod
    def at_budget(cls, report: AuditReport) -> "Outcome":
        return cls(report, report.eps, budget_text(report.norm, report.eps), *report.scores)

    @classmethod
    def at_typical_distance(cls, report: DistanceReport) -> "Outcome":
        """Take the budget at which half of the attacks succeed, or else all that ever do."""
        exposed = report.distances[(report.distances > 0) & ~_is_exempt(report)].sort().values
        nearer_half = exposed[: math.ceil(len(exposed) / 2)]
        eps = max(nearer_half[nearer_half.isfinite()].tolist(), default=0.0)
        budget = f"{report.axis.symbol} {report.axis.text(eps)}"
        return cls(report, eps, budget, report.correct.double(), (report.distances > eps).double())

    @property
    def is_measured(self) -> bool:
        """Tell whether the budget comes from the distances, and not from the user."""
        return isinstance(self.report, DistanceReport)

    @property
    def is_random(self) -> bool:
        return isinstance(self.report, AuditReport) and self.report.chances is not None

    @property
    def target(self) -> str | None:
        if self.report.targets is None:
            return None
        first, *others = self.report.targets.unique().tolist()
        name = class_name(first, self.report.class_names)
        return "the class that the attacker chose" if others else f"“{name}”"

    @property
    def safe_before(self) -> Tensor:
        report = self.report
        if report.targets is None:
            return self.right
        predicted = report.predictions[0] if report.predictions else report.labels
        return ((predicted != report.targets) | _is_exempt(report)).double()

    @property
    def exposed(self) -> float:
        """Return the number of images on which an attack could have succeeded."""
        return float(self.safe_before.sum() - _is_exempt(self.report).sum())

    @property
    def successes(self) -> float:
        return max(0.0, float(self.safe_before.sum() - self.safe_after.sum()))

    @property
    def success_rate(self) -> float:
        return self.successes / self.exposed if self.exposed else 0.0


def _is_exempt(report: Report) -> Tensor:
    """Mark the images whose target is their own class, since no attack on them counts."""
    return report.labels == (-1 if report.targets is None else report.targets)
