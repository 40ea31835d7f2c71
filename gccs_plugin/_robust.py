"""Adversarial training against the walls of the Voronoi cells. docs/recipe.md has the evidence."""

import math

import torch
from torch import Tensor, nn

from ._ascent import ascend
from ._checks import check_count, check_number, describe
from ._labels import check_batch
from ._loss import GCCSLoss
from ._simplex import DEFAULT_MEAN

_OWN_AXIS_WEIGHT = 2.0
# In outputs at the default target mean: the scale of the wall term, and of the soft maximum.
_WALL_WIDTH, _SOFTNESS = 1.0, 0.5


def robust_loss(
    model: nn.Module,
    criterion: GCCSLoss,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    steps: int = 1,
    wall_weight: float = 8.0,
) -> Tensor:
    """Attack a batch and return the loss on the result; stands where `criterion(model(x), y)` did.

    Args:
        model: A wrapped model, or a wrapper around one such as DistributedDataParallel.
        criterion: The model's `criterion()`.
        x: Images in [0, 1].
        y: Their class indices.
        eps: The L∞ radius of the attack. It may change from call to call.
        steps: The attack's steps. Raise it if the audit finds far less robustness than training.
        wall_weight: Weight of the smooth count of images that are outside their cells.
    """
    eps = check_number("eps", eps, allow_zero=True)
    wall_weight = check_number("wall_weight", wall_weight, allow_zero=True)
    steps = check_count("steps", steps)
    _check(criterion, x, y, eps)

    z = model(_attacked(model, criterion, x.detach(), y, eps, steps))
    fit = criterion(z, y)
    z, own = _for_own_class(z, y, criterion)
    mean, smoothing = criterion.target_mean, criterion.label_smoothing
    centre = mean * (1 - smoothing + smoothing / z.shape[1])
    along_axis = (z.gather(1, own).squeeze(1) - centre).square() / (2 * mean)
    # Bounded, so that images which cannot be saved stop drawing on the network's capacity.
    width = _WALL_WIDTH * mean / DEFAULT_MEAN
    outside = width * torch.sigmoid(_overshoot(z, own, mean) / width)

    shares = (y.long() != criterion.ignore_index).to(z.dtype)
    if criterion.weight is not None:
        shares = shares * criterion.weight.to(z)[own.squeeze(1)]
    added = _OWN_AXIS_WEIGHT * along_axis + wall_weight * outside
    return fit + criterion._reduce(shares * added, shares)


def _attacked(
    model: nn.Module, criterion: GCCSLoss, x: Tensor, y: Tensor, eps: float, steps: int
) -> Tensor:
    def overshoot(z: Tensor) -> Tensor:
        check_batch(z, y, criterion.ignore_index)
        return _overshoot(*_for_own_class(z, y, criterion), criterion.target_mean).sum()

    return ascend(model, x, x + eps * (2 * torch.rand_like(x) - 1), eps, steps, overshoot)


def _for_own_class(z: Tensor, y: Tensor, criterion: GCCSLoss) -> tuple[Tensor, Tensor]:
    """The outputs in fp32 or better, and a column of labels that is safe to index them with."""
    labels = y.long()
    own = labels.where(labels != criterion.ignore_index, 0)[:, None]
    return z.to(torch.promote_types(z.dtype, torch.float32)), own


def _overshoot(z: Tensor, own: Tensor, target_mean: float) -> Tensor:
    """A soft maximum of the rivals' outputs, less the own: above zero outside the cell."""
    softness = _SOFTNESS * target_mean / DEFAULT_MEAN
    rival = softness * (z.scatter(1, own, -math.inf) / softness).logsumexp(dim=1)
    return rival - z.gather(1, own).squeeze(1)


def _check(criterion: GCCSLoss, x: Tensor, y: Tensor, eps: float) -> None:
    if not isinstance(criterion, GCCSLoss):
        raise TypeError(f"criterion must be the model's criterion(); got {describe(criterion)}.")
    if not criterion.rescale or criterion.reduction != "mean":
        raise ValueError(
            "robust_loss weighs its terms against a criterion with rescale=True and "
            "reduction='mean', the defaults."
        )
    if eps > 1:
        raise ValueError(f"eps is on the scale of [0, 1] pixels, as in 8/255; got {eps:g}.")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else describe(x)
        raise ValueError(f"Images must be a float tensor in [0, 1]; got {found}.")
    if not ((x >= 0) & (x <= 1)).all():
        raise ValueError(
            f"Images must lie in [0, 1]; these span {float(x.min()):g} to {float(x.max()):g}. "
            "Leave normalisation to the model, with wrap's normalize=."
        )
    if not isinstance(y, Tensor) or y.shape != x.shape[:1]:
        raise ValueError(
            f"robust_loss needs {len(x)} class indices, since a soft label has no cell to stay "
            f"in; got {describe(y)}."
        )
