"""The adversaries of PGD-AT (Madry et al., 2018) and TRADES (Zhang et al., 2019)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, pad

from ..threat_models.ascent import training_examples
from ..threat_models.norms import Ball
from ..torch_guards.modules import in_mode
from ..torch_guards.outputs import logits_in

Criterion = Callable[[Tensor, Tensor], Tensor]

_IGNORED = -100


def pgd_examples(
    model: nn.Module, ball: Ball, y: Tensor, steps: int, criterion: Criterion = cross_entropy
) -> Tensor:
    """They raise cross-entropy, or the criterion where the labels mean nothing to that.

    Smoothed and squared losses also rise when a model grows surer of the right class.
    """

    def score(z: Tensor) -> Tensor:
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        if z.ndim == 2 and z.shape[1] > 1:
            if y.ndim == 1 and not y.is_floating_point():
                ignored = getattr(criterion, "ignore_index", _IGNORED)
                return cross_entropy(z, y.long(), ignore_index=ignored)
            if y.shape == z.shape:
                return cross_entropy(z, y.to(z.dtype))
        return criterion(z, y)

    return training_examples(model, ball, steps, score)


def trades_examples(model: nn.Module, ball: Ball, steps: int) -> Tensor:
    # Both sides of the attack's divergence are in eval mode. With batch norm, a train-mode
    # p(x) differs from p(x') before any step, and the attack would climb that difference.
    with (
        torch.no_grad(),
        in_mode(model, training=False),
        # Autocast would cache the weights that it casts here, without their gradient.
        torch.autocast(
            kind := ball.centre.device.type,
            enabled=torch.is_autocast_enabled(kind),
            cache_enabled=False,
        ),
    ):
        fixed = logits_in(model(ball.centre), model)
    noise = 1e-3 * torch.randn_like(ball.centre)  # The divergence has no gradient at x itself.
    return training_examples(model, ball, steps, lambda z: divergence(fixed, z).mean(), noise)


def divergence(z: Tensor, other: Tensor) -> Tensor:
    """KL(softmax z ‖ softmax other) for each image. A lone logit stands beside a zero."""
    if z.numel() == len(z):
        z, other = (pad(one.reshape(-1, 1), (1, 0)) for one in (z, other))
    dtype = torch.promote_types(z.dtype, torch.float32)
    first, second = z.log_softmax(1, dtype), other.log_softmax(1, dtype)
    return kl_div(second, first, reduction="none", log_target=True).sum(dim=1)
