"""Adversarial training against the walls of the Voronoi cells. docs/recipe.md has the evidence."""

import torch
from torch import Tensor, nn

from ._labels import check_batch
from ._loss import GCCSLoss
from .arguments.checks import check_count, check_number, describe
from .defaults import DEFAULT_MEAN
from .threat_models.ascent import training_examples
from .threat_models.margins import margins
from .threat_models.norms import NORMS, Ball, Linf
from .torch_guards.checkpointing import call_without_checkpoints
from .torch_guards.devices import assert_later, sent
from .torch_guards.modules import placement
from .torch_guards.outputs import logits_in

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
    norm: str = Linf.name,
    steps: int = 1,
    wall_weight: float = 8.0,
) -> Tensor:
    """Attack a batch and return the loss on the result; stands where `criterion(model(x), y)` did.

    Args:
        model: A wrapped model, or a wrapper around one such as DistributedDataParallel.
        criterion: The model's `criterion()`. Class weights, `ignore_index` and label smoothing
            carry over; `rescale=False` and `reduction="sum"` are refused.
        x: Images in [0, 1].
        y: Their class indices. Soft labels have no cell to stay in.
        eps: The radius of the attack. It may change from call to call.
        norm: "linf", "l2", "l1" or "l0".
        steps: The attack's steps, each eps·min(1.25, 2.5/steps) long. Raise it if the audit finds
            far less robustness than training.
        wall_weight: Weight of the smooth count of images that are outside their cells.
    """
    measure = NORMS[norm]()
    eps = measure.checked(eps)
    wall_weight = check_number("wall_weight", wall_weight, allow_zero=True)
    steps = check_count("steps", steps)
    _check(criterion, x, y)
    in_range = _in_range(x)
    x = sent(x, placement(model)[0]) if x.is_cpu else x
    given, y = y, sent(y, x.device)  # Labels on the host are checked at once.

    attacked = _attacked(model, criterion, Ball(x.detach(), eps, measure), given, steps)
    z = logits_in(call_without_checkpoints(model, attacked), model)
    fit = criterion(z, given)
    z, own = _for_own_class(z, y)
    mean, smoothing = criterion.target_mean, criterion.label_smoothing
    centre = mean * (1 - smoothing + smoothing / z.shape[1])
    along_axis = (z.gather(1, own[:, None]).squeeze(1) - centre).square() / (2 * mean)
    # Bounded, so that images which cannot be saved stop drawing on the network's capacity.
    width = _WALL_WIDTH * mean / DEFAULT_MEAN
    outside = width * torch.sigmoid(_overshoot(z, own, mean) / width)

    shares = (y.long() != criterion.ignore_index) * criterion._class_weights(z)[own]
    added = _OWN_AXIS_WEIGHT * along_axis + wall_weight * outside
    loss = fit + criterion._reduce(shares * added, shares)
    return loss * torch.ones_like(loss).masked_fill(~sent(in_range, loss.device), torch.nan)


def _attacked(model: nn.Module, criterion: GCCSLoss, ball: Ball, y: Tensor, steps: int) -> Tensor:
    def overshoot(z: Tensor) -> Tensor:
        check_batch(z, y, criterion.ignore_index)
        return _overshoot(*_for_own_class(z, sent(y, z.device)), criterion.target_mean)

    return training_examples(model, ball, steps, overshoot)


def _for_own_class(z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs in fp32 or better, and labels that are safe to index them with."""
    own = y.long().clamp(0, z.shape[1] - 1)
    return z.to(torch.promote_types(z.dtype, torch.float32)), own


def _overshoot(z: Tensor, own: Tensor, target_mean: float) -> Tensor:
    """A soft maximum of the competing classes' outputs, less the own: above 0 outside the cell."""
    return margins(z, own, softness=_SOFTNESS * target_mean / DEFAULT_MEAN)


def _check(criterion: GCCSLoss, x: Tensor, y: Tensor) -> None:
    if not isinstance(criterion, GCCSLoss):
        raise TypeError(f"criterion must be the model's criterion(); got {describe(criterion)}.")
    if not criterion.rescale or criterion.reduction != "mean":
        raise ValueError(
            "robust_loss weighs its terms against a criterion with rescale=True and "
            "reduction='mean', the defaults."
        )
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else describe(x)
        raise ValueError(f"Images must be a float tensor in [0, 1]; got {found}.")
    if not isinstance(y, Tensor) or y.shape != x.shape[:1]:
        raise ValueError(
            f"robust_loss needs {len(x)} class indices, since a soft label has no cell to stay "
            f"in; got {describe(y)}."
        )


def _in_range(x: Tensor) -> Tensor:
    valid = ((x >= 0) & (x <= 1)).all()
    advice = "Leave normalisation to the model: pass normalize= when you wrap it."
    if not x.is_cpu:
        assert_later(valid, f"Images must lie in [0, 1]. {advice}")
    elif not valid:
        span = f"{float(x.min()):g} to {float(x.max()):g}"
        raise ValueError(f"Images must lie in [0, 1]; these span {span}. {advice}")
    return valid
