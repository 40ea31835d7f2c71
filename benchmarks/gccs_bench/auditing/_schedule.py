"""How much effort each stage of the cascade gets, and why.

The values were chosen on the tuning half of the audit's study, and are the same for every model.
"""

from collections.abc import Iterator
from dataclasses import dataclass

# The best rival on the clean image is often not the easiest to reach. Nine is every rival of a
# ten-class model; the cap bounds the cost on a model with a thousand.
MOST_RIVALS = 36


_LAST_STEP = 0.02  # Small enough to settle in a corner.


@dataclass(frozen=True)
class Course:
    """How one run goes. Step sizes are in units of eps."""

    steps: int
    first_step: float = 2.0  # It can cross the whole ball.
    width: float = 0.5  # Of the smoothing, at the start.
    smoothed: float = 0.8  # A share of the run. The rest follows the exact gradient.
    momentum: float = 0.0

    def sizes(self, eps: float) -> Iterator[float]:
        return (eps * (_LAST_STEP + self.first_step * (1 - done) ** 2) for done in self._shares())

    def widths(self) -> Iterator[float]:
        return (self.width * max(0, 1 - done / self.smoothed) for done in self._shares())

    def _shares(self) -> Iterator[float]:
        return (at / self.steps for at in range(self.steps))


@dataclass(frozen=True)
class Round:
    """The two shares are runs for each image that still stands."""

    course: Course
    least: float
    most: float


@dataclass(frozen=True)
class Effort:
    margin: Course  # Most images that fall at all fall here, and then cost nothing more.
    targeted: Course
    rivals_at_once: int
    restarts: tuple[Round, ...]  # Ever longer runs on ever fewer near misses.
    long: tuple[Round, ...]
    idle_rounds: int  # The long rounds end after this many in a row have broken nothing.
    square_images: float  # The share of the images, nearest misses first, that it starts on.
    first_queries: int
    masked_queries: int  # The least that an image gets where gradients cannot be trusted.
    draws: int  # For each gradient of a random model, or of one with ripples.


def _long_rounds(steps: int, least: float, most: float) -> tuple[Round, ...]:
    # On a flat margin, small steps along the exact gradient make most of the way. Where units
    # must be switched on first, the smoothing has to last.
    exact = Course(steps, width=0.3, smoothed=0.4, momentum=0.3)
    smooth = Course(steps, first_step=1, width=0.3, momentum=0.5)
    return tuple(Round(course, least, most) for course in (exact, smooth, exact, exact))


EFFORTS = {
    "quick": Effort(
        margin=Course(4),
        targeted=Course(2),
        rivals_at_once=3,
        restarts=(Round(Course(10), 0.1, 0.5),),
        long=(),
        idle_rounds=0,
        square_images=0.1,
        first_queries=20,
        masked_queries=320,
        draws=4,
    ),
    "standard": Effort(
        margin=Course(5),
        targeted=Course(3),
        rivals_at_once=9,
        restarts=(Round(Course(10), 0.5, 3), Round(Course(25), 0.15, 1.2)),
        long=_long_rounds(60, 0.05, 1.2),
        idle_rounds=2,
        square_images=0.2,
        first_queries=20,
        masked_queries=1280,
        draws=8,
    ),
    "thorough": Effort(
        margin=Course(10),
        targeted=Course(10),
        rivals_at_once=MOST_RIVALS,
        restarts=(Round(Course(30), 2, 9),),
        long=_long_rounds(150, 0.2, 2) * 3,
        idle_rounds=4,
        square_images=1,
        first_queries=320,
        masked_queries=5120,
        draws=20,
    ),
}
DEFAULT_EFFORT = "standard"
