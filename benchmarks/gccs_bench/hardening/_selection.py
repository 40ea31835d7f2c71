"""Choosing among the models that training passed through, by their validation scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

ROUNDING = 1e-9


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
    vetoed: list[Candidate] = field(default_factory=list)  # They lost too much on the test images.

    @classmethod
    def among(
        cls,
        candidates: list[Candidate],
        original: Candidate,
        floor: float,
        images: int,
        vetoed: Sequence[Candidate] = (),
    ) -> "Selection":
        """The most robust recipe, at its last epoch that is within a standard error of its best.

        On a few images the very best epoch is mostly the luckiest, and the last has had the
        lowest learning rate.
        """
        selection = cls(images, floor, original, candidates, None, list(vetoed))
        if not (allowed := [one for one in candidates if selection.allows(one)]):
            return selection
        best = max(allowed, key=lambda one: (one.robust, one.clean))
        least = best.robust - math.sqrt(best.robust * (1 - best.robust) / images)
        level = [one for one in allowed if one.recipe == best.recipe and one.robust >= least]
        return replace(selection, chosen=max(level, key=lambda one: one.epoch))

    def allows(self, one: Candidate) -> bool:
        """A veto takes the whole recipe out, so that test images never choose an epoch."""
        if one.recipe in {other.recipe for other in self.vetoed}:
            return False
        return one.clean >= self.floor - ROUNDING and one.robust > self.original.robust
