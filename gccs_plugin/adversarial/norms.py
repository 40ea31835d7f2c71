"""The norms that limit an attacker: L∞, L2, L1 and L0."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .._support.checks import Registry, check_number
from .._support.devices import rows_of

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
        """Return the change in each value if the ball's largest L2 change is spread evenly."""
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
        """Return where a budget lies on the axis of a plot."""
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
        """Return a budget times a factor, as a valid budget in this norm."""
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


# More rounds would bring the L2 projection nearer to the exact one, but slow every step.
_PROJECTION_ROUNDS = 3


@NORMS.add
class Linf(Norm):
    """Measures the largest change of any value."""

    name, symbol, order = "linf", "L∞", math.inf
    largest_eps, has_usual_eps = 1.0, True

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        return points.clamp(*ball.bounds)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.nan_to_num(0).sign()

    def noise(self, like: Tensor, eps: Radius) -> Tensor:
        return eps * (2 * torch.rand_like(like) - 1)

    def random_point(self, ball: Ball) -> Tensor:
        return torch.lerp(*ball.bounds, torch.rand_like(ball.centre))

    def patched(self, ball: Ball, points: Tensor, patch: Tensor) -> Tensor:
        return self.project(ball, points + 2 * ball.eps * patch)

    def with_rounding(self, eps: float, values: int) -> float:
        return eps + PIXEL_ROUNDING

    def budget_text(self, eps: float) -> str:
        levels = eps * 255
        return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-9 else f"{eps:.4g}"


@NORMS.add
class L2(Norm):
    """Measures the Euclidean length of a perturbation."""

    name, symbol, order = "l2", "L2", 2

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        # The nearest point is clip(centre + t * offset) for some t up to 1. Each round hands the
        # length that clipping saved to the other pixels; t only grows, and stays feasible.
        offset = points - ball.centre
        t = (ball.eps / self._divisor(offset)).clamp_max(1)
        for _ in range(_PROJECTION_ROUNDS):
            moved = torch.addcmul(ball.centre, t, offset)
            clipped = moved.clamp(0, 1)
            is_clipped = moved.ne_(clipped)  # A CPU multiplies a mask of floats far faster.
            spent = self._divisor(clipped.sub_(ball.centre).mul_(is_clipped)).square()
            left = (ball.eps**2 - spent).clamp_min(0).sqrt()
            free = offset.addcmul(offset, is_clipped, value=-1)
            t = (left / self._divisor(free)).clamp_max(1)
        return torch.addcmul(ball.centre, t, offset).clamp_(0, 1)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        # It is scaled first, since the squares of a tiny gradient underflow.
        scale = gradient.abs().mean(dim=tuple(range(1, gradient.ndim)), keepdim=True)
        usable = unblocked((gradient / scale).nan_to_num(0, 0, 0), points)
        return usable / self._divisor(usable)

    def noise(self, like: Tensor, eps: Radius) -> Tensor:
        direction = torch.randn_like(like)
        return eps * direction / self._divisor(direction)


_BISECTIONS = 30  # The L1 projection finds its threshold in this many steps of bisection.
# A move of the gradient-free search redraws this share of the perturbation.
_REDRAWN_SHARE = 0.2


class Sparse(Norm):
    """Steps towards a corner of the ball, since projecting a dense step would undo most of it."""

    is_sparse = True

    @abstractmethod
    def corner(self, ball: Ball, gradient: Tensor) -> Tensor:
        """Return the points of the ball that maximise a linear function with this gradient."""

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0)
        return ((gradient > 0).to(points.dtype) - points).masked_fill_(gradient == 0, 0)

    def gain(self, ball: Ball, points: Tensor, gradient: Tensor) -> Tensor:
        """Return the mean size of the gradient over the values that the best corner changes."""
        change = self.corner(ball, gradient) - ball.centre
        rise = (gradient.nan_to_num(0, 0, 0) * change).flatten(1).sum(dim=1)
        return rise / self._divisor(change).flatten()

    def spread_evenly(self, eps: float, values: int) -> float:
        return math.sqrt(min(eps, eps**2) / values)

    def noise(self, like: Tensor, eps: Radius) -> Tensor:
        return self.corner(Ball(like, eps, self), torch.randn_like(like)) - like

    def patched(self, ball: Ball, points: Tensor, patch: Tensor) -> Tensor:
        """Give up some of the change at random, and spend that inside the patch."""
        offset, dropped = points - ball.centre, max(_REDRAWN_SHARE, 1 / (ball.largest_eps + 1))
        kept = (offset != 0) & (torch.rand_like(offset) > dropped)
        fresh = patch * torch.rand_like(offset)
        return self.corner(ball, torch.where(kept, 1e3 * offset.sign(), fresh))

    def checked(self, eps: object, values: int | None = None) -> float:
        budget = super().checked(eps)
        if values is not None and budget > values:
            raise ValueError(
                f"eps={budget:g} in {self.symbol} is more than an image's {values:,} values can "
                "change. Budgets are on the scale of [0, 1] pixels."
            )
        return budget


@NORMS.add
class L1(Sparse):
    """Measures the sum of the absolute changes."""

    name, symbol, order = "l1", "L1", 1
    example_eps, momentum = 10, 0.5

    def corner(self, ball: Ball, gradient: Tensor) -> Tensor:
        centre, gradient = ball.centre.flatten(1), gradient.flatten(1).nan_to_num(0)
        room = self.steepest(gradient, centre)
        worth = gradient.abs().masked_fill_(room == 0, 0)
        # The steepest values take all their room until the budget is spent. Sorting them all
        # would cost a CPU more than a small model does; asking if it is done would stall a GPU.
        count = 4 * math.ceil(ball.largest_eps) + 8 if centre.is_cpu else centre.shape[1]
        eps = ball.eps.flatten(1) if isinstance(ball.eps, Tensor) else ball.eps
        while True:
            best = worth.topk(min(count, centre.shape[1]))
            rooms = room.gather(1, best.indices)
            spent = rooms.abs().cumsum(dim=1)
            done = (spent[:, -1:] >= eps) | (best.values[:, -1:] == 0)
            if count >= centre.shape[1] or done.all():
                break
            count *= 4
        left = (eps - spent + rooms.abs()).clamp_min_(0)
        moved = centre.scatter_add(1, best.indices, rooms.clamp(-left, left))
        return moved.clamp_(0, 1).view(ball.centre.shape)

    def step(self, ball: Ball, points: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """Take a Frank-Wolfe step. The ball is 2·eps across, so that size reaches the corner."""
        share = size / (2 * ball.eps + 1e-30)
        share = share.clamp_max(1) if isinstance(share, Tensor) else min(share, 1)
        return points.lerp(self.corner(ball, gradient), share).clamp_(0, 1)

    def rescaled(self, ball: Ball, points: Tensor, factor: Tensor) -> Tensor:
        return ball.centre.lerp(points, factor.clamp_max(1)).clamp_(0, 1)

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        # The nearest point has every offset shrunk by one amount, and then clipped.
        offset = points - ball.centre
        length, room = offset.abs(), self.steepest(offset, ball.centre).abs()

        def shrunk(amount: Tensor) -> Tensor:
            return (length - amount).clamp_min_(0).minimum(room)

        high = length.amax(dim=tuple(range(1, length.ndim)), keepdim=True)
        low = torch.zeros_like(high)
        high = high * (self.size(shrunk(low)) > ball.eps)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            over = self.size(shrunk(middle)) > ball.eps
            low, high = middle.where(over, low), high.where(over, middle)
        return torch.addcmul(ball.centre, shrunk(high), offset.sign()).clamp_(0, 1)

    def random_point(self, ball: Ball) -> Tensor:
        return self.corner(ball, torch.randn_like(ball.centre))


@NORMS.add
class L0(Sparse):
    """Counts the values that changed."""

    name, symbol, order = "l0", "L0", 0
    # Nothing lies between two corners, so the momentum alone keeps the steps from swinging.
    example_eps, momentum, is_whole = 20, 0.85, True

    def corner(self, ball: Ball, gradient: Tensor) -> Tensor:
        gradient = gradient.nan_to_num(0)
        room = self.steepest(gradient, ball.centre)
        return self._with_best(ball, (ball.centre + room).clamp_(0, 1), gradient * room)

    def step(self, ball: Ball, points: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        return self.corner(ball, gradient)

    def rescaled(self, ball: Ball, points: Tensor, factor: Tensor) -> Tensor:
        return self.project(ball, points)

    def project(self, ball: Ball, points: Tensor) -> Tensor:
        clipped = points.clamp(0, 1)
        nearer = (points - ball.centre).square() - (points - clipped).square()
        return self._with_best(ball, clipped, nearer)

    def _with_best(self, ball: Ball, changed: Tensor, worth: Tensor) -> Tensor:
        centre, count = ball.centre.flatten(1), min(int(ball.largest_eps), ball.centre[0].numel())
        best = worth.flatten(1).topk(count, sorted=isinstance(ball.eps, Tensor)).indices
        values = changed.flatten(1).gather(1, best)
        if isinstance(ball.eps, Tensor):
            allowed = torch.arange(1, count + 1, device=centre.device) <= ball.eps.flatten(1)
            values = values.where(allowed, centre.gather(1, best))
        return centre.scatter(1, best, values).view(ball.centre.shape)

    def diameter(self, values: int) -> float:
        return values

    def with_rounding(self, eps: float, values: int) -> float:
        return eps

    def scaled(self, eps: float, factor: float) -> float:
        return float(math.ceil(eps * factor))

    def checked(self, eps: object, values: int | None = None) -> float:
        if not (budget := check_number("eps", eps, allow_zero=True)).is_integer():
            raise ValueError(
                f"In L0, eps is the number of values that may change, so it must be whole, such as "
                f"{self.example_eps}; got {budget:g}."
            )
        return super().checked(budget, values)

    def budget_text(self, eps: float) -> str:
        return f"{eps:.0f}"

    @property
    def axis_label(self) -> str:
        return "share of values changed"

    def on_axis(self, eps: float, values: int) -> float:
        return eps / values
