"""What became of each image at one budget, in the same terms for every kind of audit."""

import math
from dataclasses import dataclass

import numpy as np

from gccs_plugin.threat_models.norms import NORMS

from ...measures import budget_text
from .curve import Axis
from .gallery import BrokenImages, class_name
from .records import BudgetRecord, DistanceRecord


@dataclass(frozen=True, eq=False)
class Outcome:
    """An image is safe while the model has it right or, if targeted, does not say its target.

    Each array has a 0 or 1 for each image, or else the chance of that under a random model.
    """

    record: BudgetRecord | DistanceRecord
    eps: float
    budget: str  # As it reads.
    right: np.ndarray
    safe_before: np.ndarray
    safe_after: np.ndarray
    broken_images: BrokenImages

    @classmethod
    def of(cls, record: BudgetRecord | DistanceRecord, images: BrokenImages) -> "Outcome":
        if isinstance(record, DistanceRecord):
            return cls._at_the_typical_distance(record, images)
        right, after = np.array(record.chances or (record.correct, record.survived), dtype=float)
        budget = budget_text(record.norm, record.eps)
        return cls(record, record.eps, budget, right, _safe_before(record, right), after, images)

    @classmethod
    def _at_the_typical_distance(cls, record: DistanceRecord, images: BrokenImages) -> "Outcome":
        """That which fells half of the images that could fall, or else all of those that did."""
        right, distances = np.array(record.correct, dtype=float), distances_in(record)
        before = _safe_before(record, right)
        exposed = np.sort(distances[(before > 0) & ~_is_exempt(record)])
        nearer_half = exposed[: math.ceil(len(exposed) / 2)]
        eps = float(nearer_half[np.isfinite(nearer_half)].max(initial=0))
        axis = Axis.covering(distances, NORMS[record.norm]())
        budget = f"{axis.symbol} {axis.text(eps)}"
        return cls(record, eps, budget, right, before, before * (distances > eps), images)

    @property
    def is_measured(self) -> bool:
        """Whether the budget comes from the distances, and not from the user."""
        return isinstance(self.record, DistanceRecord)

    @property
    def is_random(self) -> bool:
        return isinstance(self.record, BudgetRecord) and self.record.chances is not None

    @property
    def target(self) -> str | None:
        if self.record.targets is None:
            return None
        first, *others = set(self.record.targets)
        name = class_name(first, self.record.class_names)
        return "the class that the attacker chose" if others else f"“{name}”"

    @property
    def exposed(self) -> float:
        """The number of images that an attack could have felled."""
        return float(self.safe_before.sum() - _is_exempt(self.record).sum())

    @property
    def fallen(self) -> float:
        return max(0.0, float(self.safe_before.sum() - self.safe_after.sum()))

    @property
    def share_fallen(self) -> float:
        return self.fallen / self.exposed if self.exposed else 0.0


def distances_in(record: DistanceRecord) -> np.ndarray:
    return np.array([math.inf if one is None else one for one in record.distances])


def _is_exempt(record: BudgetRecord | DistanceRecord) -> np.ndarray:
    """An image of its target's own class cannot fall."""
    return np.equal(record.labels, -1 if record.targets is None else record.targets)


def _safe_before(record: BudgetRecord | DistanceRecord, right: np.ndarray) -> np.ndarray:
    if record.targets is None:
        return right
    said = record.predictions[0] if record.predictions else record.labels
    return (np.not_equal(said, record.targets) | _is_exempt(record)).astype(float)
