"""The norms that limit an attacker. The audit, the table and the checks know no other list."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .checks import check_number
from .registry import Registry

# A pixel near 1 has a float32 step of 6e-8, and a toolkit may round a few times.
_PIXEL_ROUNDING = 3e-7
_RELATIVE_ROUNDING = 1e-5
_PROJECTION_ROUNDS = 3
_PATCH_SIZE = 0.4  # A share of eps.


class Distance:
    """A measure of a change: enough to check an attack, but not to run one."""

    name: str
    symbol: str
    order: float

    def size(self, change: Tensor) -> Tensor:
        """One number for each image, in a shape that broadcasts against it."""
        pixels = tuple(range(1, change.ndim))
        return torch.linalg.vector_norm(change, self.order, dim=pixels, keepdim=True)

    def diameter(self, values: int) -> float:
        """The distance from a black image to a white one."""
        return values ** (1 / self.order)

    def with_rounding(self, eps: float, values: int) -> float:
        """The largest size that still counts as within `eps`."""
        return eps * (1 + _RELATIVE_ROUNDING) + _PIXEL_ROUNDING * self.diameter(values)

    def budget_text(self, eps: float) -> str:
        return f"{eps:.4g}"

    @property
    def axis_label(self) -> str:
        return f"{self.symbol} eps"

    def on_axis(self, eps: float, values: int) -> float:
        return eps


class L0(Distance):
    """The number of values that changed."""

    name, symbol, order = "l0", "L0", 0

    def diameter(self, values: int) -> float:
        return values

    def with_rounding(self, eps: float, values: int) -> float:
        return eps

    @property
    def axis_label(self) -> str:
        return "share of values changed"

    def on_axis(self, eps: float, values: int) -> float:
        return eps / values


class Norm(Distance, ABC):
    """A distance within which the audit and adversarial training can search."""

    largest_eps = math.inf  # Whatever the image's size.
    has_usual_eps = False  # Whether the field has budgets that can serve as defaults.

    @abstractmethod
    def project(self, ball: "Ball", points: Tensor) -> Tensor:
        """The nearest points that lie in the ball and in [0, 1]."""

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The steepest step of size 1, whatever the gradient's size; none where that is NaN."""

    @abstractmethod
    def noise(self, like: Tensor, eps: float) -> Tensor:
        """A random change of size at most `eps`."""

    def random_point(self, ball: "Ball") -> Tensor:
        return self.project(ball, ball.centre + self.noise(ball.centre, ball.eps))

    def patched(self, ball: "Ball", points: Tensor, patch: Tensor) -> Tensor:
        """A move of the gradient-free search: along a patch of signs, and back to the surface."""
        offset = points - ball.centre + patch * (_PATCH_SIZE * ball.eps / self._divisor(patch))
        return (ball.centre + offset * (ball.eps / self._divisor(offset))).clamp_(0, 1)

    def checked(self, eps: object) -> float:
        budget = check_number("eps", eps, allow_zero=True)
        if budget > self.largest_eps:
            raise ValueError(
                f"eps={budget:g} is more than the whole [0, 1] range of a pixel. "
                f"Did you mean {budget:g}/255?"
            )
        return budget

    def _divisor(self, change: Tensor) -> Tensor:
        return self.size(change).clamp_min(1e-30)


@dataclass(frozen=True, eq=False)
class Ball:
    """The images that an attacker may choose from: a norm's ball, cut off at [0, 1]."""

    centre: Tensor
    eps: float
    norm: Norm

    def __getitem__(self, rows: Tensor) -> "Ball":
        return Ball(self.centre[rows], self.eps, self.norm)

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The least and the most that any one pixel can be."""
        return (self.centre - self.eps).clamp_min_(0), (self.centre + self.eps).clamp_max_(1)

    def project(self, points: Tensor) -> Tensor:
        return self.norm.project(self, points)

    def random_point(self) -> Tensor:
        return self.norm.random_point(self)


NORMS: Registry[Norm] = Registry("norm", "symbol", "order")


@NORMS.add
class Linf(Norm):
    name, symbol, order = "linf", "L∞", math.inf
    largest_eps, has_usual_eps = 1.0, True

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        return points.clamp(*ball.bounds)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.nan_to_num(0).sign()

    def noise(self, like: Tensor, eps: float) -> Tensor:
        return eps * (2 * torch.rand_like(like) - 1)

    def random_point(self, ball: Ball) -> Tensor:
        return torch.lerp(*ball.bounds, torch.rand_like(ball.centre))

    def patched(self, ball: Ball, points: Tensor, patch: Tensor) -> Tensor:
        return self.project(ball, points.add(patch, alpha=2 * ball.eps))

    def with_rounding(self, eps: float, values: int) -> float:
        return eps + _PIXEL_ROUNDING

    def budget_text(self, eps: float) -> str:
        levels = eps * 255
        return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-9 else f"{eps:.4g}"


@NORMS.add
class L2(Norm):
    name, symbol, order = "l2", "L2", 2

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        # The nearest point is clip(centre + t * offset) for some t up to 1. Each round hands the
        # length that clipping saved to the other pixels; t only grows, and stays feasible.
        offset = points - ball.centre
        t = (ball.eps / self._divisor(offset)).clamp_max(1)
        for _ in range(_PROJECTION_ROUNDS):
            moved = torch.addcmul(ball.centre, t, offset)
            clipped = moved.clamp(0, 1)
            free = moved == clipped
            spent = self._divisor((clipped - ball.centre) * ~free).square()
            left = (ball.eps**2 - spent).clamp_min(0).sqrt()
            t = (left / self._divisor(offset * free)).clamp_max(1)
        return torch.addcmul(ball.centre, t, offset).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        # Scaled first, since the squares of a tiny gradient underflow.
        scale = gradient.abs().mean(dim=tuple(range(1, gradient.ndim)), keepdim=True)
        gradient = (gradient / scale).nan_to_num(0, 0, 0)
        blocked = ((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0))
        usable = gradient.masked_fill(blocked, 0)
        return usable / self._divisor(usable)

    def noise(self, like: Tensor, eps: float) -> Tensor:
        direction = torch.randn_like(like)
        return eps * direction / self._divisor(direction)
