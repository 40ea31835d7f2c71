"""How much effort each stage of the cascade gets, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Round:
    steps: int
    runs_per_image: float  # For each image that still stands.


@dataclass(frozen=True)
class CascadeSchedule:
    """Step sizes are in units of eps. The values were tuned on half of the audit's study."""

    # The first step can cross the whole ball, and the last is small enough to settle in a corner.
    first_step: float = 2.0
    last_step: float = 0.02
    step_decay: float = 2.0

    # margin: most images that fall at all fall here, and then cost nothing more.
    margin_steps: int = 6

    # targeted: the best rival on the clean image is often not the easiest to reach. Nine is every
    # rival of a ten-class model; the cap bounds the cost on a model with a thousand.
    targeted_steps: int = 3
    rivals_at_once: int = 9
    most_rivals: int = 36

    # restarts: ever longer runs on ever fewer near misses. The last round repeats while it pays.
    rounds: tuple[Round, ...] = (Round(10, 0.7), Round(30, 0.25), Round(80, 0.06))
    most_rounds: int = 10
    least_runs: int = 8  # Or a small audit's late rounds would be empty.
    widening: float = 6  # More runs for each image, times the share that the last round broke.
    optimism: float = 0.25  # Over the root of a pair's steps: one with few has more left to gain.

    # long: a run that closes this much more of its gap than any before it shows a margin that is
    # flat and then falls away, so that near misses are a poor guide. Random probes look for one.
    sudden_gain: float = 0.4
    probes: int = 16
    probe_steps: int = 30
    long_steps: int = 300
    long_first_step: float = 1.0  # These steps shrink slowly, to keep moving across the plateau.
    long_step_decay: float = 1.0
    long_targeted_steps: int = 100
    rivals_per_sweep: int = 2
    most_sweeps: int = 5
    idle_share: float = 0.002  # A sweep that breaks no more than this share of images is the last.

    # transfer: a surrogate's gradients are only a guide, so its runs stay short.
    transfer_steps: int = 20

    # square: nearly free on a sound model. It grows to about the 5,000 queries of AutoAttack's
    # while it breaks an image, or beats the gradients' margin on this share of them.
    first_queries: int = 20
    query_growth: int = 4
    most_queries: int = 5120
    outdone_share: float = 0.1


SCHEDULE = CascadeSchedule()
