"""What a norm must know, and the ball that it makes."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...arguments.checks import check_number
from ...arguments.registry import Registry
from ...torch_guards.devices import rows_of

# A pixel near 1 has a float32 step of 6e-8, and a toolkit may round a few times.
PIXEL_ROUNDING = 3e-7
_RELATIVE_ROUNDING = 1e-5
# A move of the gradient-free search is this share of eps. Larger moves are accepted less often.
_PATCH_SIZE = 0.4

# A radius is one number for all images, or one for each in the shape that `Norm.size` returns.
Radius = float | Tensor


class Norm(ABC):
    """Measures a perturbation, and gives attacks the steps that they need to search within it."""

    name: str
    symbol: str
    order: float
    largest_eps = math.inf  # This limit holds for images of any size.
    has_usual_eps = False  # Whether the field has budgets that can serve as defaults.
    example_eps = 0.5
    is_sparse = False  # Whether a change leaves most values alone.
    is_whole = False  # Whether its sizes are whole numbers.
    momentum = 0.0  # Each step's direction has at least this share of earlier gradients.

    def size(self, change: Tensor) -> Tensor:
        """Return the norm of each image's perturbation, in a shape that broadcasts against it."""
        pixels = tuple(range(1, change.ndim))
        return torch.linalg.vector_norm(change, self.order, dim=pixels, keepdim=True)

    def diameter(self, values: int) -> float:
        """Return the distance from a black image to a white one."""
        return values ** (1 / self.order)

    def spread_evenly(self, eps: float, values: int) -> float:
        """Return what each value moves by, if the ball's largest L2 change is spread over all."""
        return eps / self.diameter(values)

    def with_rounding(self, eps: float, values: int) -> float:
        """Return the largest size that still counts as within `eps`."""
        return eps * (1 + _RELATIVE_ROUNDING) + PIXEL_ROUNDING * self.diameter(values)

    def budget_text(self, eps: float) -> str:
        return f"{eps:.4g}"

    @property
    def axis_label(self) -> str:
        return f"{self.symbol} eps"

    def on_axis(self, eps: float, values: int) -> float:
        return eps

    @abstractmethod
    def project(self, ball: "Ball", points: Tensor) -> Tensor:
        """Return the nearest points that lie in the ball and in [0, 1]."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """Return the direction of steepest ascent at unit length, or zero for a NaN gradient."""

    @abstractmethod
    def noise(self, like: Tensor, eps: Radius) -> Tensor:
        """Return a random perturbation of size at most `eps`."""

    def step(self, ball: "Ball", points: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """Return the next points of a gradient ascent."""
        direction = self.steepest(gradient, points)
        if isinstance(size, Tensor):
            return self.project(ball, points + size * direction)
        return self.project(ball, points.add(direction, alpha=size))

    def gain(self, ball: "Ball", points: Tensor, gradient: Tensor) -> Tensor:
        """Return how much a function with this gradient rises for each unit that eps grows."""
        usable = unblocked(gradient.nan_to_num(0, 0, 0), points)
        return (usable * self.steepest(usable, points)).flatten(1).sum(dim=1)

    def rescaled(self, ball: "Ball", points: Tensor, factor: Tensor) -> Tensor:
        """Move points along with their ball, whose radius was multiplied by `factor`."""
        return self.project(ball, ball.centre.lerp(points, factor))

    def random_point(self, ball: "Ball") -> Tensor:
        return self.project(ball, ball.centre + self.noise(ball.centre, ball.eps))

    def patched(self, ball: "Ball", points: Tensor, patch: Tensor) -> Tensor:
        """Make a gradient-free move along a patch of signs, and go back to the ball's surface."""
        offset = points - ball.centre + patch * (_PATCH_SIZE * ball.eps / self._divisor(patch))
        return (ball.centre + offset * (ball.eps / self._divisor(offset))).clamp_(0, 1)

    def scaled(self, eps: float, factor: float) -> float:
        return eps * factor

    def checked(self, eps: object, values: int | None = None) -> float:
        """Return `eps` if it is valid. `values` is the size of an image, once that is known."""
        budget = check_number("eps", eps, allow_zero=True)
        if budget > self.largest_eps:
            raise ValueError(
                f"eps={budget:g} is more than the whole [0, 1] range of a pixel. "
                f"Did you mean {budget:g}/255?"
            )
        return budget

    def _divisor(self, change: Tensor) -> Tensor:
        return self.size(change).clamp_min(1e-30)


def unblocked(gradient: Tensor, points: Tensor) -> Tensor:
    """Return the gradient with zeros wherever it would take a value out of [0, 1]."""
    # The masks are floats, which a CPU multiplies far faster.
    can_fall, can_rise = points.clone().gt_(0), points.clone().lt_(1)
    return (gradient.clamp_max(0) * can_fall).addcmul_(gradient.clamp_min(0), can_rise)


@dataclass(frozen=True, eq=False)
class Ball:
    """Holds the images that an attacker may choose from: a norm's ball, cut off at [0, 1]."""

    centre: Tensor
    eps: Radius
    norm: Norm

    def __getitem__(self, rows: Tensor) -> "Ball":
        eps = rows_of(self.eps, rows) if isinstance(self.eps, Tensor) else self.eps
        return Ball(rows_of(self.centre, rows), eps, self.norm)

    @cached_property
    def largest_eps(self) -> float:
        return float(self.eps.max()) if isinstance(self.eps, Tensor) else self.eps

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest value that each pixel can take."""
        return (self.centre - self.eps).clamp_min_(0), (self.centre + self.eps).clamp_max_(1)

    def project(self, points: Tensor) -> Tensor:
        return self.norm.project(self, points)

    def random_point(self) -> Tensor:
        return self.norm.random_point(self)


NORMS: Registry[Norm] = Registry("norm", "symbol", "order")
