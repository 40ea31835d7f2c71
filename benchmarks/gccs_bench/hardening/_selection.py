"""Choosing among the blends of given and trained weights, by their validation scores."""

from dataclasses import dataclass, field, replace

ROUNDING = 1e-9
_FAIR_PART = 0.5


@dataclass(frozen=True)
class Candidate:
    recipe: str
    share: float  # Of the trained weights.
    clean: float
    robust: float
    balanced: float | None = None  # The mean of the classes' clean accuracies, since version 3.
    epoch: int | None = None  # Version 1 of the record chose an epoch, and did not blend.


@dataclass(frozen=True)
class Selection:
    images: int
    floor: float  # On clean accuracy.
    original: Candidate
    balanced_floor: float = 0.0
    candidates: list[Candidate] = field(default_factory=list)
    chosen: Candidate | None = None

    @classmethod
    def within(cls, limit: float, original: Candidate, images: int) -> "Selection":
        return cls(images, original.clean - limit, original, (original.balanced or 0) - limit)

    def updated(self, candidate: Candidate) -> "Selection":
        """With this one too, and with the most robust one that is allowed."""
        candidates = [*self.candidates, candidate]
        allowed = (
            one for one in candidates if self.keeps_limit(one) and one.robust > self.original.robust
        )
        chosen = max(allowed, key=lambda one: (one.robust, one.clean), default=None)
        return replace(self, candidates=candidates, chosen=chosen)

    def keeps_limit(self, one: Candidate) -> bool:
        margins = one.clean - self.floor, (one.balanced or 0) - self.balanced_floor
        return min(margins) >= -ROUNDING

    def share_nearer_the_limit(self, recipe: str) -> float | None:
        """Halfway to the next larger share, if only the limit keeps that one from being chosen."""
        if self.chosen is None or self.chosen.recipe != recipe:
            return None
        own = (one for one in self.candidates if one.recipe == recipe)
        larger = [one for one in own if one.share > self.chosen.share]
        nearest = min(larger, key=lambda one: one.share, default=self.chosen)
        is_better = nearest.robust > self.chosen.robust
        return round((nearest.share + self.chosen.share) / 2, 4) if is_better else None

    @property
    def is_satisfying(self) -> bool:
        """Whether the limit has left a fair part of the robustness that training found."""
        best = max((one.robust for one in self.candidates), default=0)
        return self.chosen is not None and self.chosen.robust >= _FAIR_PART * best
