"""Adversarial training in a user's own loop."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from .._support.checks import check_choice, check_count, check_number, describe
from .._support.devices import assert_later, to_device
from .._support.networks import placement
from ..loss import GCCSLoss, check_batch, to_probabilities
from ..simplex import DEFAULT_MEAN
from .ascent import Steps, competing_outputs, training_examples
from .methods import Criterion, pgd_at, pgd_examples, plain_step, trades
from .norms import NORMS, Ball, Linf

# This weighs the squared distance from the true class's output to its target.
_OWN_AXIS_WEIGHT = 2.0
# These are the scales of the boundary term and of the soft maximum, at the default target mean.
_WALL_WIDTH, _SOFTNESS = 1.0, 0.5


class WallRecipe:
    """Holds the attack and the loss of `method="walls"`, with terms for the decision boundaries.

    Its nearest relative is MMA training (Ding et al. 2020), which also penalises the margin under
    attack. Here the budget is fixed, and the penalty is bounded. A soft label counts each of its
    classes by its probability.
    """

    def __init__(self, criterion: object, wall_weight: float) -> None:
        if not isinstance(criterion, GCCSLoss):
            raise TypeError(
                f"method='walls' needs the model's criterion(); got {describe(criterion)}."
            )
        if not criterion.rescale or criterion.reduction != "mean":
            raise ValueError(
                "robust_loss weighs its terms against a criterion with rescale=True and "
                "reduction='mean', the defaults."
            )
        self.criterion, self.wall_weight = criterion, wall_weight
        self.scale = criterion.target_mean / DEFAULT_MEAN

    def examples(self, model: nn.Module, ball: Ball, y: Tensor, steps: Steps) -> Tensor:
        def overshoot(z: Tensor) -> Tensor:
            check_batch(z, y, self.criterion.ignore_index)
            z, targets = self._with_targets(z, y)
            return (targets * self._overshoots(z)).sum(dim=1)

        return training_examples(model, ball, steps, overshoot)

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        criterion = self.criterion
        fit = criterion(z, y)
        z, targets = self._with_targets(z, y)
        mean, smoothing = criterion.target_mean, criterion.label_smoothing
        centres = mean * ((1 - smoothing) * targets + smoothing / z.shape[1])
        along_axis = (z - centres).square() / (2 * mean)
        # The term is bounded, so that hopeless images stop using up the network's capacity.
        width = _WALL_WIDTH * self.scale
        outside = width * torch.sigmoid(self._overshoots(z) / width)
        shares = targets * criterion._class_weights(z)
        added = _OWN_AXIS_WEIGHT * along_axis + self.wall_weight * outside
        return fit + criterion._reduce(shares * added, shares)

    def _with_targets(self, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        return z, to_probabilities(z, to_device(y, z.device), self.criterion.ignore_index)

    def _overshoots(self, z: Tensor) -> Tensor:
        """Return, for each class, a soft maximum of the other outputs less its own."""
        softness = _SOFTNESS * self.scale
        scaled, top = z / softness, z.argmax(dim=1)
        # Taking the top class out of the total would lose all precision, so it is summed apart.
        shares = scaled.softmax(dim=1).scatter(1, top[:, None], 0.0)
        others = scaled.logsumexp(dim=1, keepdim=True) + (-shares).log1p()
        without_top = competing_outputs(scaled, top).logsumexp(dim=1, keepdim=True)
        return softness * others.scatter(1, top[:, None], without_top) - z


# The default attack mixes these two sequences of step sizes, in units of eps. On MNIST at 0.3,
# each alone gave less robust accuracy than ten steps: the long one in a network with batch norm,
# and the short one in a network without it.
_LONG_STEPS, _SHORT_STEPS = (1.25, 0.75, 0.5), (0.5, 0.5, 0.5)
_USUAL_STEPS = 7  # Madry et al. take as many on CIFAR-10.
_USUAL_WALL_WEIGHT = 8.0


def robust_loss(
    model: nn.Module,
    criterion: Criterion,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    method: str | None = None,
    norm: str = Linf.name,
    steps: int | None = None,
    wall_weight: float | None = None,
    beta: float = 6.0,
    awp: float = 0.0,
) -> Tensor:
    """Attack a batch, and return the loss on the result. Call it for `criterion(model(x), y)`.

    Args:
        model: Any classifier, or a wrapper around one such as DistributedDataParallel.
        criterion: Any function from outputs and labels to a loss.
        x: Images in [0, 1].
        y: Their class indices, or soft labels such as mixup's.
        eps: The radius of the attack. It may change from call to call.
        method: "pgd-at", which is the default for every criterion, "trades", or "walls", which
            adds terms for the decision boundaries to a GCCSLoss and is the default only if
            `wall_weight` is given. "walls" refuses `rescale=False` and `reduction="sum"`.
        norm: "linf", "l2", "l1" or "l0".
        steps: The number of equal attack steps, each eps·min(1.25, 2.5/steps) long. By default,
            an L∞ attack takes three steps, long for a random half of the images and short for the
            rest. TRADES and the other norms take 7. One step can overfit catastrophically.
        wall_weight: For "walls", the weight of the smooth count of misclassified images. The
            default is 8.
        beta: For "trades", the weight of the divergence.
        awp: The size of an adversarial weight perturbation, as a share of each layer's norm.
            0.005 is usual.
    """
    if method is None:
        method = "pgd-at" if wall_weight is None else "walls"
    check_choice("method", method, ("pgd-at", "trades", "walls"))
    measure = NORMS[norm]()
    eps = measure.checked(eps)
    if steps is not None:
        steps = check_count("steps", steps)
    if wall_weight is None:
        wall_weight = _USUAL_WALL_WEIGHT
    wall_weight = check_number("wall_weight", wall_weight, allow_zero=True)
    beta = check_number("beta", beta, allow_zero=True)
    awp = check_number("awp", awp, allow_zero=True)
    _check(criterion, x, y)
    in_range = _in_range(x)
    with _outside_inference_mode():
        x, y = (batch.clone() if batch.is_inference() else batch for batch in (x, y))
        x = to_device(x, placement(model)[0]) if x.is_cpu else x
        attack_steps: Steps = steps or _USUAL_STEPS
        if steps is None and method != "trades" and isinstance(measure, Linf):
            attack_steps = _mixed_step_sizes(x)
        ball, step = Ball(x.detach(), eps, measure), plain_step(criterion)
        if method == "walls":
            recipe = WallRecipe(criterion, wall_weight)
            adversary = partial(recipe.examples, steps=attack_steps)
            loss = pgd_at(model, ball, y, plain_step(recipe.loss), adversary, awp).loss
        elif method == "pgd-at":
            adversary = partial(pgd_examples, steps=attack_steps, criterion=criterion)
            loss = pgd_at(model, ball, to_device(y, x.device), step, adversary, awp).loss
        else:
            ball, y = Ball(x, eps, measure), to_device(y, x.device)
            is_summed = getattr(criterion, "reduction", None) == "sum"
            loss = trades(
                model, ball, y, step, steps=attack_steps, beta=beta, awp=awp, is_summed=is_summed
            ).loss
    return loss * torch.ones_like(loss).masked_fill(~to_device(in_range, loss.device), torch.nan)


def _mixed_step_sizes(x: Tensor) -> list[Tensor]:
    """Draw the long or the short steps for each image, so that no one attack can be overfitted."""
    is_long = torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < 0.5
    return [
        torch.where(is_long, long, short).to(x.dtype)
        for long, short in zip(_LONG_STEPS, _SHORT_STEPS, strict=True)
    ]


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """Leave inference mode, in which Lightning validates and no attack has gradients."""
    had_gradients = torch.is_grad_enabled()
    with torch.inference_mode(mode=False), torch.set_grad_enabled(had_gradients):
        yield


def _check(criterion: Criterion, x: Tensor, y: Tensor) -> None:
    if not callable(criterion) or isinstance(criterion, type):
        raise TypeError(
            f"criterion must be a loss, such as nn.CrossEntropyLoss(); got {describe(criterion)}."
        )
    if not isinstance(x, Tensor) or not x.is_floating_point():
        found = x.dtype if isinstance(x, Tensor) else describe(x)
        raise ValueError(f"Images must be a float tensor in [0, 1]; got {found}.")
    if not x.numel():
        raise ValueError("The batch is empty: robust_loss needs at least one image.")
    if not isinstance(y, Tensor) or y.shape[:1] != x.shape[:1]:
        raise ValueError(f"robust_loss needs a tensor of {len(x)} labels; got {describe(y)}.")


def _in_range(x: Tensor) -> Tensor:
    lowest, highest = x.detach().aminmax()
    # Mixing two white pixels can round to just above 1.
    valid = (lowest >= 0) & (highest <= 1 + 2 * torch.finfo(x.dtype).eps)
    advice = "Leave normalisation to the model: pass normalize= when you wrap it."
    if not x.is_cpu:
        assert_later(valid, f"Images must lie in [0, 1]. {advice}")
    elif not valid:
        span = f"{float(lowest):g} to {float(highest):g}"
        raise ValueError(f"Images must lie in [0, 1]; these span {span}. {advice}")
    return valid
