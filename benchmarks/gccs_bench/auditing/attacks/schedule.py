"""How much effort each stage of the cascade gets, and why.

The values were chosen on the tuning half of the audit's study, and are the same for every model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

# The stages' names.
WHITE_BOX = MARGIN, TARGETED, RESTARTS, LONG = "margin", "targeted", "restarts", "long"
TRANSFER, BYPASS, AVERAGED, PATHS = "transfer", "bypass", "averaged", "paths"
GRADIENT_FREE, EXHAUSTIVE = "square", "exhaustive"
INDIRECT = (TRANSFER, BYPASS, AVERAGED, GRADIENT_FREE)

# The best competing class on the clean image is often not the easiest to reach. A ten-class model
# has nine; the cap bounds the cost on a model with a thousand.
MOST_COMPETITORS = 36


Start = Literal["clean", "random", "worst"]  # The last is the best point that the attacker has.


@dataclass(frozen=True)
class StepSchedule:
    """How one run goes. Step sizes are in units of eps."""

    steps: int
    first_step: float = 2.0  # It can cross the whole ball.
    width: float = 0.5  # Of the smoothing, at the start.
    smoothed: float = 0.8  # A share of the run. The rest follows the exact gradient.
    momentum: float = 0.0
    last_step: float = 0.02  # Small enough to settle in a corner.

    def sizes(self, eps: float) -> Iterator[float]:
        return (
            eps * (self.last_step + self.first_step * (1 - done) ** 2) for done in self._shares()
        )

    def widths(self) -> Iterator[float]:
        return (self.width * max(0, 1 - done / self.smoothed) for done in self._shares())

    def _shares(self) -> Iterator[float]:
        return (at / self.steps for at in range(self.steps))


@dataclass(frozen=True)
class RadiusRound:
    """A round of the search for smallest perturbations, with a run for so many classes."""

    schedule: StepSchedule
    first_share: float  # By which a radius may change in one step.
    classes: int = 1

    def shares(self) -> Iterator[float]:
        steps = self.schedule.steps
        return (self.first_share * (1 - at / steps) ** 2 for at in range(steps))


@dataclass(frozen=True)
class DistanceEffort:
    scale: RadiusRound
    each_class: RadiusRound
    restarts: RadiusRound
    refining: RadiusRound


def _distance_effort(classes: int, restarts: int, steps: tuple[int, int, int]) -> DistanceEffort:
    return DistanceEffort(
        RadiusRound(StepSchedule(8), 2),
        RadiusRound(StepSchedule(steps[0]), 0.6, classes),
        RadiusRound(StepSchedule(steps[1], width=0.6, smoothed=0.4, momentum=0.3), 0.2, restarts),
        # On a flat margin, one long run from far off gains more than small steps do.
        RadiusRound(StepSchedule(steps[2], smoothed=0.3, momentum=0.3, last_step=0.003), 0.03),
    )


@dataclass(frozen=True)
class Effort:
    margin_steps: int  # Most images that fall at all fall here, and then cost nothing more.
    targeted_steps: int
    competitors_at_once: int
    restart_steps: tuple[int, ...]  # Ever longer runs on ever fewer near misses.
    long_steps: tuple[int, ...]  # The last is repeated while images fall.
    caution: float  # A pair is worth a run if so many times the last round's gain would break it.
    steps_for_classes: int  # In a round, an image gets about so many for its classes together.
    idle_rounds: int  # The long rounds end after this many in a row have broken nothing.
    square_images: float  # The share of the images, nearest misses first, that it starts on.
    first_queries: int
    masked_queries: int  # The least that an image gets where gradients cannot be trusted.
    draws: int  # For each gradient of a random model, or of one with ripples.
    enumerated_bytes: float  # Of activations, that trying every change of one image may cost.
    distances: DistanceEffort


EFFORTS = {
    "quick": Effort(
        margin_steps=4,
        targeted_steps=2,
        competitors_at_once=3,
        restart_steps=(10,),
        long_steps=(),
        caution=0.5,
        steps_for_classes=30,
        idle_rounds=0,
        square_images=0.1,
        first_queries=20,
        masked_queries=320,
        draws=2,
        enumerated_bytes=0,
        distances=_distance_effort(3, 1, (5, 10, 15)),
    ),
    "standard": Effort(
        margin_steps=5,
        targeted_steps=3,
        competitors_at_once=9,
        restart_steps=(10, 25),
        long_steps=(60, 150, 400, 1000),
        caution=2,
        steps_for_classes=200,
        idle_rounds=2,
        square_images=0.1,
        first_queries=20,
        masked_queries=1280,
        draws=4,
        enumerated_bytes=2e9,
        distances=_distance_effort(9, 2, (10, 20, 108)),
    ),
    "thorough": Effort(
        margin_steps=10,
        targeted_steps=10,
        competitors_at_once=MOST_COMPETITORS,
        restart_steps=(30, 30),
        long_steps=(100, 100, 300, 300, 1000),
        caution=5,
        steps_for_classes=500,
        idle_rounds=4,
        square_images=1,
        first_queries=320,
        masked_queries=5120,
        draws=16,
        enumerated_bytes=5e10,
        distances=_distance_effort(MOST_COMPETITORS, 8, (25, 80, 200)),
    ),
}
DEFAULT_EFFORT = "standard"
