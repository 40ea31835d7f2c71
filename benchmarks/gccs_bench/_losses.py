"""The training losses of the baselines. Regularisers and adversaries wrap an objective."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div, normalize, one_hot

from gccs_plugin import GCCSLoss, robust_loss
from gccs_plugin._ascent import ascend

Objective = Callable[[Tensor, Tensor], Tensor]
# (images, outputs, the objective's value) to a penalty with a weight of 1.
Regulariser = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass
class TrainingLoss:
    """An objective, optionally on adversarial images, plus penalties."""

    objective: Objective
    eps: float
    attack_steps: int
    regularisers: list[tuple[float, Regulariser]] = field(default_factory=list)
    pgd_eps: float = 0.0
    trades_weight: float = 0.0

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        if self.pgd_eps:
            start = x + self.pgd_eps * (2 * torch.rand_like(x) - 1)
            x = self._ascend(model, x, start, self.pgd_eps, lambda z: cross_entropy(z, y))
        if self.regularisers:
            x = x.detach().requires_grad_()
        z = model(x).float()
        fit = self.objective(z, y)
        loss = fit + sum(weight * penalty(x, z, fit) for weight, penalty in self.regularisers)
        if self.trades_weight:
            x, fixed = x.detach(), z.detach()
            start = x + 1e-3 * torch.randn_like(x)  # The divergence has no gradient at x itself.
            worst = self._ascend(model, x, start, self.eps, lambda moved: _kl(fixed, moved))
            loss = loss + self.trades_weight * _kl(z, model(worst).float())
        return loss

    def _ascend(
        self, model: nn.Module, x: Tensor, start: Tensor, eps: float, score: Callable[..., Tensor]
    ) -> Tensor:
        return ascend(model, x, start, eps, self.attack_steps, lambda z: score(z.float()))


def _kl(z: Tensor, other: Tensor) -> Tensor:
    """KL(softmax z ‖ softmax other), averaged over the batch."""
    return kl_div(other.log_softmax(1), z.log_softmax(1), reduction="batchmean", log_target=True)


def gccs(targets: dict[str, Any], added_weight: float) -> Objective:
    """Kept at cross-entropy's size, which the learning rate and the penalties are set for."""
    loss = GCCSLoss(**targets, cross_entropy=added_weight)
    return lambda z, y: loss(z, y) / max(1, added_weight)


def gccs_robust(eps: float, added_weight: float) -> Callable[[nn.Module, Tensor, Tensor], Tensor]:
    criterion = GCCSLoss(cross_entropy=added_weight)
    return lambda model, x, y: robust_loss(model, criterion, x, y, eps=eps) / max(1, added_weight)


def max_mahalanobis(z: Tensor, y: Tensor, norm: float) -> Tensor:
    """Half the squared distance to equiangular centres, over `norm` to suit ordinary rates."""
    classes = z.shape[1]
    centres = (one_hot(y, classes) - 1 / classes) * (norm / math.sqrt(1 - 1 / classes))
    return (z - centres).square().sum(dim=1).mean() / (2 * norm)


def jacobian(x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
    """Half the squared Frobenius norm of dz/dx."""
    return _squared_jacobian(x, z) / 2


def cross_lipschitz(x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
    """The mean over pairs of classes of the squared difference of their input gradients."""
    return _squared_jacobian(x, z - z.mean(dim=1, keepdim=True)) * 2 / z.shape[1]


def input_gradient(x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
    """The squared norm of each sample's loss gradient; `fit` is their losses' mean."""
    return _mean_squared_gradient(fit * len(x), x)


def _squared_jacobian(x: Tensor, z: Tensor) -> Tensor:
    """An unbiased estimate, from one random direction for each sample."""
    direction = normalize(torch.randn_like(z), dim=1)
    return z.shape[1] * _mean_squared_gradient((z * direction).sum(), x)


def _mean_squared_gradient(total: Tensor, x: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    return gradient.square().sum() / len(x)
