"""The attack inside adversarial training, which the recipe and its baselines share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ._modules import in_mode


@torch.enable_grad()  # A validation loop asks for the loss under no_grad.
def ascend(
    model: nn.Module,
    x: Tensor,
    start: Tensor,
    eps: float,
    steps: int,
    score: Callable[[Tensor], Tensor],
) -> Tensor:
    """Take sign steps from `start` up the outputs' `score`, staying within `eps` of `x`."""
    low, high = (x - eps).clamp_min(0), (x + eps).clamp_max(1)
    stride = eps * min(2.5 / steps, 1.25)
    current = start.clamp(low, high)
    with in_mode(model, training=False):
        for _ in range(steps):
            (gradient,) = torch.autograd.grad(score(model(current.requires_grad_())), current)
            current = (current.detach() + stride * gradient.sign()).clamp(low, high)
    return current
