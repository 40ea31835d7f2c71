"""L1 and L0, in which an attacker changes a few values a lot."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from ...arguments.checks import check_number
from ._norm import NORMS, Ball, Norm, Radius

_BISECTIONS = 30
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
