"""L∞ and L2, in which an attacker changes every value a little."""

import math

import torch
from torch import Tensor

from ._norm import NORMS, PIXEL_ROUNDING, Ball, Norm, Radius, unblocked

_PROJECTION_ROUNDS = 3


@NORMS.add
class Linf(Norm):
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
