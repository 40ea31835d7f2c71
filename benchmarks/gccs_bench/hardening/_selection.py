"""The rule that chooses one of the interpolated models, by their scores on validation images."""

from dataclasses import dataclass, field, replace
from operator import attrgetter

from torch import Tensor

from ..measures import Interval, class_weights, paired_difference

ROUNDING = 1e-9
# With this many validation images, the limit on clean accuracy applies to the scores as measured.
ENOUGH_IMAGES = 1000
# With fewer, a model that may be within the limit is chosen over one that was measured within it,
# if its robust accuracy is higher by this much. A smaller gain is not worth the risk.
_LARGE_GAIN = 0.05
# The clean and the balanced accuracy each reject a model that is exactly at the limit one time in
# twenty, so together they do so at most one time in ten.
_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Candidate:
    """The validation scores of one model. The fields are the keys in hardening.json.

    Attributes:
        recipe: The name of the recipe that made the hardened weights.
        share: The interpolation coefficient, from 0 for the original weights to 1 for the hardened.
        clean: The clean accuracy.
        robust: The accuracy under a short PGD attack.
        balanced: The mean of the classes' clean accuracies.
        drop_interval: A 90% interval of the accuracy that it loses against the original model.
            Each end is the larger of those for the clean and for the balanced accuracy.
    """

    recipe: str
    share: float
    clean: float
    robust: float
    balanced: float = 0.0
    drop_interval: Interval = (0.0, 0.0)

    @classmethod
    def scored(
        cls,
        recipe: str,
        coefficient: float,
        robust: float,
        *,
        was_right: Tensor,
        is_right: Tensor,
        labels: Tensor,
    ) -> "Candidate":
        """Score a model by the images that it, and the original model, classify correctly."""
        before, after, weights = was_right.numpy(), is_right.numpy(), class_weights(labels)
        clean = paired_difference(before, after, _CONFIDENCE).interval
        balanced = paired_difference(before * weights, after * weights, _CONFIDENCE).interval
        drop = max(clean[0], balanced[0]), max(clean[1], balanced[1])
        accuracies = float(after.mean()), robust, float((after * weights).mean())
        return cls(recipe, coefficient, *accuracies, drop)

    @property
    def description(self) -> str:
        if self.share == 0:
            return "the original weights"
        if self.share == 1:
            return "the hardened weights"
        return f"{100 * self.share:g}% hardened and {100 - 100 * self.share:g}% original weights"


@dataclass(frozen=True)
class Selection:
    """The candidates so far, and the best of them. The fields are the keys in hardening.json.

    Attributes:
        images: The number of validation images.
        floor: The clean accuracy that the limit requires.
        balanced_floor: The balanced accuracy that the limit requires.
        chosen: The best candidate, or None if none is better than the original model.
    """

    images: int
    floor: float
    original: Candidate
    balanced_floor: float = 0.0
    candidates: list[Candidate] = field(default_factory=list)
    chosen: Candidate | None = None

    @classmethod
    def within(cls, limit: float, original: Candidate, images: int) -> "Selection":
        """Start a selection in which the clean and balanced accuracies may fall by `limit`."""
        return cls(images, original.clean - limit, original, original.balanced - limit)

    @property
    def limit(self) -> float:
        return self.original.clean - self.floor

    def updated(self, candidate: Candidate) -> "Selection":
        """Add a candidate, and choose again."""
        candidates = [*self.candidates, candidate]
        better = [
            model
            for model in filter(self.is_allowed, candidates)
            if self.merit(model) > self.original.robust + ROUNDING
        ]
        chosen = max(better, key=lambda model: (self.merit(model), model.clean), default=None)
        return replace(self, candidates=candidates, chosen=chosen)

    def drop(self, candidate: Candidate) -> float:
        """Return the larger of the measured losses in clean and in balanced accuracy."""
        original = self.original
        return max(original.clean - candidate.clean, original.balanced - candidate.balanced)

    def keeps_limit(self, candidate: Candidate) -> bool:
        """Say whether the candidate is within the limit, as measured."""
        return self.drop(candidate) <= self.limit + ROUNDING

    def is_uncertain(self, candidate: Candidate) -> bool:
        """Say whether the images are too few to tell on which side of the limit it lies."""
        least, most = candidate.drop_interval
        return self.images < ENOUGH_IMAGES and least <= self.limit < most

    def is_allowed(self, candidate: Candidate) -> bool:
        return self.keeps_limit(candidate) or self.is_uncertain(candidate)

    def merit(self, candidate: Candidate) -> float:
        """Return the robust accuracy, less a penalty if it was measured over the limit."""
        penalty = 0 if self.keeps_limit(candidate) else _LARGE_GAIN
        return round(candidate.robust - penalty, 9)  # Rounding errors must not break a tie.

    def objection(self, candidate: Candidate) -> str | None:
        """Say why a candidate is not the chosen one, or return None if it is."""
        if candidate == self.chosen:
            return None
        if not self.is_allowed(candidate):
            return "over the limit"
        rival = self.chosen or self.original
        if candidate.robust <= rival.robust:
            return f"no more robust than {rival.description}"
        return f"may be over the limit, for little more robustness than {rival.description}"

    @property
    def ruled_out(self) -> Candidate | None:
        """The most robust candidate, if only the limit keeps it from being chosen."""
        best = max(self.candidates, key=attrgetter("robust", "clean"), default=self.original)
        return best if best.robust > (self.chosen or self.original).robust else None

    def coefficient_nearer_the_limit(self) -> float | None:
        """Return the next coefficient of a bisection, where the limit costs robustness."""
        chosen = self.chosen
        if chosen is None or not self.keeps_limit(chosen):
            return None
        larger = [model for model in self.candidates if model.share > chosen.share]
        nearest = min(larger, key=attrgetter("share"), default=chosen)
        if nearest.robust <= chosen.robust:
            return None
        return round((nearest.share + chosen.share) / 2, 4)
