"""Adversarial training against the decision boundaries. docs/method.md has the formula."""

import torch
from torch import Tensor, nn

from ._labels import check_batch, to_probabilities
from ._loss import GCCSLoss
from .arguments.checks import describe
from .defaults import DEFAULT_MEAN
from .threat_models.ascent import Steps, training_examples
from .threat_models.margins import competing_outputs
from .threat_models.norms import Ball
from .torch_guards.devices import sent

_OWN_AXIS_WEIGHT = 2.0
# These are the scales of the boundary term and of the soft maximum, at the default target mean.
_WALL_WIDTH, _SOFTNESS = 1.0, 0.5


class WallRecipe:
    """Holds the attack and the loss of `method="walls"`.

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
        return z, to_probabilities(z, sent(y, z.device), self.criterion.ignore_index)

    def _overshoots(self, z: Tensor) -> Tensor:
        """Return, for each class, a soft maximum of the other outputs less its own."""
        softness = _SOFTNESS * self.scale
        scaled, top = z / softness, z.argmax(dim=1)
        # Taking the top class out of the total would lose all precision, so it is summed apart.
        shares = scaled.softmax(dim=1).scatter(1, top[:, None], 0.0)
        others = scaled.logsumexp(dim=1, keepdim=True) + (-shares).log1p()
        without_top = competing_outputs(scaled, top).logsumexp(dim=1, keepdim=True)
        return softness * others.scatter(1, top[:, None], without_top) - z
