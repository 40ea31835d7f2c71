"""The images that an attacker may choose from: a norm ball, cut off at [0, 1]."""

import torch
from torch import Tensor

_PROJECTION_ROUNDS = 3


def lengths(v: Tensor) -> Tensor:
    return torch.linalg.vector_norm(v, dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)


class Ball:
    def __init__(self, centre: Tensor, eps: float, norm: str) -> None:
        self.centre, self.eps, self.norm = centre, eps, norm
        self.low, self.high = (centre - eps).clamp_min_(0), (centre + eps).clamp_max_(1)

    def __getitem__(self, rows: Tensor) -> "Ball":
        return Ball(self.centre[rows], self.eps, self.norm)

    def project(self, points: Tensor) -> Tensor:
        if self.norm == "linf":
            return torch.minimum(torch.maximum(points, self.low), self.high)
        # The nearest point is clip(centre + t * offset) for some t up to 1. Each round hands the
        # length that clipping saved to the other pixels; t only grows, and stays feasible.
        offset = points - self.centre
        t = (self.eps / lengths(offset)).clamp_max(1)
        for _ in range(_PROJECTION_ROUNDS):
            moved = torch.addcmul(self.centre, t, offset)
            clipped = moved.clamp(0, 1)
            free = moved == clipped
            spent = lengths((clipped - self.centre) * ~free).square()
            t = ((self.eps**2 - spent).clamp_min(0).sqrt() / lengths(offset * free)).clamp(max=1)
        return torch.addcmul(self.centre, t, offset).clamp_(0, 1)

    def direction(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The steepest step of length 1, whatever the gradient's size."""
        if self.norm == "linf":
            return gradient.sign()
        blocked = ((points <= 0) & (gradient < 0)) | ((points >= 1) & (gradient > 0))
        usable = gradient.masked_fill(blocked, 0)
        return usable / lengths(usable)

    def random_point(self) -> Tensor:
        if self.norm == "linf":
            return torch.lerp(self.low, self.high, torch.rand_like(self.centre))
        noise = torch.randn_like(self.centre)
        return self.project(self.centre + self.eps * noise / lengths(noise))
