"""Choosing among the blends of given and trained weights, by their validation scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

ROUNDING = 1e-9
_FAIR_PART = 0.5


@dataclass(frozen=True)
class Candidate:
    recipe: str
    share: float  # Of the trained weights.
    clean: float
    robust: float
    epoch: int | None = None  # Version 1 of the record chose an epoch, and did not blend.


@dataclass(frozen=True)
class Selection:
    images: int
    floor: float  # On clean accuracy.
    original: Candidate
    candidates: list[Candidate] = field(default_factory=list)
    chosen: Candidate | None = None
    vetoed: list[Candidate] = field(default_factory=list)  # They lost too much on the test images.

    def updated(
        self, candidates: Sequence[Candidate] = (), vetoed: Sequence[Candidate] = ()
    ) -> "Selection":
        """With these too, and with the most robust one that is allowed."""
        new = replace(
            self, candidates=[*self.candidates, *candidates], vetoed=[*self.vetoed, *vetoed]
        )
        allowed = filter(new._allows, new.candidates)
        return replace(new, chosen=max(allowed, key=_merit, default=None))

    @property
    def is_satisfying(self) -> bool:
        """Whether the limit has left a fair part of the robustness that training found."""
        best = max((one.robust for one in self.candidates), default=0)
        return self.chosen is not None and self.chosen.robust >= _FAIR_PART * best

    def _allows(self, one: Candidate) -> bool:
        is_better = one.clean >= self.floor - ROUNDING and one.robust > self.original.robust
        return is_better and one not in self.vetoed


def _merit(one: Candidate) -> tuple[float, float]:
    """Of two equals, the one nearer the given weights may only remember the images better."""
    return one.robust, one.share
