"""The audit's stages, and how much effort each of them gets.

The values were chosen on the tuning half of the audit's study, and are the same for every model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

# Reports show the stages under these names.
WHITE_BOX = MARGIN, TARGETED, RESTARTS, LONG = "margin", "targeted", "restarts", "long"
TRANSFER, BYPASS, AVERAGED, PATHS = "transfer", "bypass", "averaged", "paths"
GRADIENT_FREE, EXHAUSTIVE, THOROUGH = "square", "exhaustive", "thorough"
INDIRECT = (TRANSFER, BYPASS, AVERAGED, GRADIENT_FREE)
# The search for smallest perturbations has these rounds, before and after its restarts.
EACH_CLASS, REFINING = "each class", "refining"

# The wrong class with the highest clean logit is often not the easiest to reach. A ten-class model
# has nine to try, and this cap bounds the cost on a model with a thousand.
MOST_COMPETITORS = 36

# A run starts from the clean image, from a random point, or from the best point found so far.
Start = Literal["clean", "random", "best"]


@dataclass(frozen=True)
class StepSchedule:
    """Holds the step sizes and the smoothing of one run. Step sizes are in units of eps.

    Attributes:
        first_step: Steps decay from this size. The default can cross the whole ball.
        width: The smoothing's width at the start, as a share of how far an attack moves the inputs
            of each activation. A wider one sees more inactive units, but is less exact.
        smoothed: The share of the run over which that width shrinks to zero.
        last_step: Steps decay to this size. The default is small enough to settle in a corner.
    """

    steps: int
    first_step: float = 2.0
    width: float = 0.5
    smoothed: float = 0.8
    momentum: float = 0.0
    last_step: float = 0.02

    def course(self, eps: float) -> Iterator[tuple[float, float]]:
        """Yield each step's size and the width of its smoothing."""
        for step in range(self.steps):
            done = step / self.steps
            size = eps * (self.last_step + self.first_step * (1 - done) ** 2)
            yield size, self.width * max(0, 1 - done / self.smoothed)


@dataclass(frozen=True)
class RadiusRound:
    """Describes one round of the search for smallest perturbations.

    Attributes:
        first_change: The largest relative change of a radius in the first step. It decays to zero.
        classes: The number of runs for each image, each towards one wrong class.
    """

    schedule: StepSchedule
    first_change: float
    classes: int = 1

    def changes(self) -> Iterator[float]:
        """Yield the largest relative change of a radius that each step allows."""
        steps = self.schedule.steps
        return (self.first_change * (1 - step / steps) ** 2 for step in range(steps))


def _distance_rounds(
    classes: int, restarts: int, steps: tuple[int, int, int]
) -> dict[str, RadiusRound]:
    restart = StepSchedule(steps[1], width=0.6, smoothed=0.4, momentum=0.3)
    # On a flat margin, one long run from far off gains more than small steps do.
    long_run = StepSchedule(steps[2], smoothed=0.3, momentum=0.3, last_step=0.003)
    return {
        EACH_CLASS: RadiusRound(StepSchedule(steps[0]), 0.6, classes),
        RESTARTS: RadiusRound(restart, 0.2, restarts),
        REFINING: RadiusRound(long_run, 0.03),
    }


@dataclass(frozen=True)
class Effort:
    """Sets how hard the audit tries. Larger numbers find more examples, and take longer.

    The efforts are nested. `quick` is `standard` stopped early, and `thorough` goes on from the
    end of `standard`. So more effort is never weaker on any image, and less never costs more.

    Attributes:
        margin_steps: The length of the first run, in which most attacks that can succeed do.
        targeted_steps: The length of the runs towards each wrong class.
        competitors_at_once: The number of classes that get such a run before the audit asks
            whether further classes are worth one.
        restart_steps: The lengths of the short rounds of restarts.
        long_steps: The lengths of the long rounds. The last is repeated while attacks succeed.
        caution: An image and a class get another run if their remaining margin is under this
            many times a large improvement of the last round.
        steps_for_classes: In one round, an image's runs have about this many steps in all.
        idle_rounds: The long rounds end after this many in a row have had no success.
        square_images: The share of the images, smallest margins first, on which the gradient-free
            search starts.
        first_queries: The length of that first search.
        masked_queries: The fewest queries that an image gets where gradients cannot be trusted.
        draws: The number of calls over which a random or rough gradient is averaged.
        enumerated_bytes: In L0, every possible change is tried if the passes for one image have
            at most this many bytes of activations in all.
        distances: The rounds of the search for smallest perturbations, by their names.
        stops_early: Whether the audit ends before the long rounds, where gradients can be trusted.
        builds_on: An effort that runs first. This one then attacks the images that it left.
    """

    margin_steps: int
    targeted_steps: int
    competitors_at_once: int
    restart_steps: tuple[int, ...]
    long_steps: tuple[int, ...]
    caution: float
    steps_for_classes: int
    idle_rounds: int
    square_images: float
    first_queries: int
    masked_queries: int
    draws: int
    enumerated_bytes: float
    distances: dict[str, RadiusRound]
    stops_early: bool = False
    builds_on: "Effort | None" = None


_STANDARD = Effort(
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
    distances=_distance_rounds(9, 2, (10, 20, 108)),
)
EFFORTS = {
    "quick": replace(_STANDARD, stops_early=True),
    "standard": _STANDARD,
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
        distances=_distance_rounds(MOST_COMPETITORS, 8, (25, 80, 200)),
        builds_on=_STANDARD,
    ),
}
DEFAULT_EFFORT = "standard"
