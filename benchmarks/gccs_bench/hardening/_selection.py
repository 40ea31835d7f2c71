"""Choosing among the models that training passed through, by their validation scores."""

import math
from dataclasses import dataclass, replace

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Candidate:
    recipe: str
    epoch: int
    clean: float
    robust: float


@dataclass(frozen=True)
class Selection:
    images: int
    floor: float  # On clean accuracy.
    original: Candidate
    candidates: list[Candidate]
    chosen: Candidate | None

    @classmethod
    def among(
        cls, candidates: list[Candidate], original: Candidate, floor: float, images: int
    ) -> "Selection":
        """The most robust recipe, at its last epoch that is within a standard error of its best.

        On a few images the very best epoch is mostly the luckiest, and the last has had the
        lowest learning rate.
        """
        selection = cls(images, floor, original, candidates, None)
        if not (allowed := [one for one in candidates if selection.allows(one)]):
            return selection
        best = max(allowed, key=lambda one: (one.robust, one.clean))
        least = best.robust - math.sqrt(best.robust * (1 - best.robust) / images)
        level = [one for one in allowed if one.recipe == best.recipe and one.robust >= least]
        return replace(selection, chosen=max(level, key=lambda one: one.epoch))

    def allows(self, one: Candidate) -> bool:
        return one.clean >= self.floor - _ROUNDING and one.robust > self.original.robust
