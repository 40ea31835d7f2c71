"""How much effort each stage of the cascade gets, and why.

The values were chosen on the tuning half of the audit's study, and are the same for every model.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal

# The stages' names.
MARGIN, TARGETED, LONG, EXHAUSTIVE = "margin", "targeted", "long", "exhaustive"
WHITE_BOX = (MARGIN, TARGETED, "restarts", LONG)
TRANSFER, BYPASS, AVERAGED, GRADIENT_FREE = "transfer", "bypass", "averaged", "square"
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
class RestartRound:
    """The two shares are runs for each image that is still robust."""

    schedule: StepSchedule
    least: float
    most: float


@dataclass(frozen=True)
class Polishing:
    steps: int  # At first.
    first_share: float  # Of the images that are still robust.
    idle_rounds: int  # It ends after this many in a row have broken nothing.

    def runs(self) -> Iterator[tuple[Start, StepSchedule]]:
        """They grow longer, since ever fewer images are worth one."""
        for cycle in count():
            steps = round(self.steps * min(1 + cycle / 2, 4))
            yield "worst", StepSchedule(steps, 1.5, 0.1, 1, momentum=0.4, last_step=0.01)
            # Units that are off need wide smoothing, but only at first.
            yield "random", StepSchedule(2 * steps, 2, 0.6, 0.3, momentum=0.3, last_step=0.01)
            yield "worst", StepSchedule(self.steps, 0.2, 0.02, 1, momentum=0.7, last_step=0.003)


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
    margin: StepSchedule  # Most images that fall at all fall here, and then cost nothing more.
    targeted: StepSchedule
    competitors_at_once: int
    restarts: tuple[RestartRound, ...]  # Ever longer runs on ever fewer near misses.
    long: tuple[RestartRound, ...]
    idle_rounds: int  # The long rounds end after this many in a row have broken nothing.
    polishing: Polishing
    most_steps: int  # For each image on average, at which polishing ends.
    square_images: float  # The share of the images, nearest misses first, that it starts on.
    first_queries: int
    masked_queries: int  # The least that an image gets where gradients cannot be trusted.
    draws: int  # For each gradient of a random model, or of one with ripples.
    enumerated_bytes: float  # Of activations, that trying every change of one image may cost.
    distances: DistanceEffort


def _long_rounds(steps: int, least: float, most: float) -> tuple[RestartRound, ...]:
    # On a flat margin, small steps along the exact gradient make most of the way. Where units
    # must be switched on first, the smoothing has to last.
    exact = StepSchedule(steps, width=0.5, smoothed=0.3, momentum=0.3)
    smooth = StepSchedule(steps, first_step=1, width=0.3, momentum=0.5)
    return tuple(RestartRound(schedule, least, most) for schedule in (exact, smooth))


EFFORTS = {
    "quick": Effort(
        margin=StepSchedule(4),
        targeted=StepSchedule(2),
        competitors_at_once=3,
        restarts=(RestartRound(StepSchedule(10), 0.1, 0.5),),
        long=(),
        idle_rounds=0,
        polishing=Polishing(10, 0, 0),
        most_steps=0,
        square_images=0.1,
        first_queries=20,
        masked_queries=320,
        draws=4,
        enumerated_bytes=0,
        distances=_distance_effort(3, 1, (5, 10, 15)),
    ),
    "standard": Effort(
        margin=StepSchedule(5),
        targeted=StepSchedule(3),
        competitors_at_once=9,
        restarts=(
            RestartRound(StepSchedule(10), 0.5, 8),
            RestartRound(StepSchedule(25), 0.15, 1.5),
        ),
        long=_long_rounds(60, 0.05, 0.6),
        idle_rounds=1,
        polishing=Polishing(40, 0.05, 9),
        most_steps=290,
        square_images=0.2,
        first_queries=20,
        masked_queries=1280,
        draws=8,
        enumerated_bytes=2e9,
        distances=_distance_effort(9, 2, (10, 20, 108)),
    ),
    "thorough": Effort(
        margin=StepSchedule(10),
        targeted=StepSchedule(10),
        competitors_at_once=MOST_COMPETITORS,
        restarts=(RestartRound(StepSchedule(30), 2, 9),),
        long=_long_rounds(150, 0.2, 2) * 4,
        idle_rounds=3,
        polishing=Polishing(100, 0.5, 12),
        most_steps=4000,
        square_images=1,
        first_queries=320,
        masked_queries=5120,
        draws=20,
        enumerated_bytes=5e10,
        distances=_distance_effort(MOST_COMPETITORS, 8, (25, 80, 200)),
    ),
}
DEFAULT_EFFORT = "standard"
