"""Scores on validation images, by which an epoch is chosen."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin.threat_models.ascent import training_examples
from gccs_plugin.threat_models.margins import margins
from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.kernels import exact_fp32
from gccs_plugin.torch_guards.modules import placement

from ..data import ImagesInMemory, Split
from ..statistics import class_weights
from ._loop import correct

_ATTACKED_IMAGES, _ATTACK_STEPS, _BATCH = 500, 10, 100


def accuracy(right: Tensor, labels: Tensor, balanced: bool) -> float:
    weights = torch.from_numpy(class_weights(labels)) if balanced else 1.0
    return float((right.double() * weights).mean())


@dataclass(frozen=True)
class RobustScore:
    """Accuracy under a short attack on the margin, which a saturated softmax does not blunt."""

    validation: Split
    eps: float
    norm: Norm
    balanced: bool

    def __call__(self, model: nn.Module) -> float:
        images = self.validation.sample(_ATTACKED_IMAGES)
        attacked = torch.cat([self._attacked(model, x, y) for x, y in images.batches(_BATCH)])
        survived = correct(model, Split.whole(ImagesInMemory(attacked), images.labels))
        return accuracy(survived & correct(model, images), images.labels, self.balanced)

    def _attacked(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        device = placement(model)[0]
        ball, y = Ball(x.to(device), self.eps, self.norm), y.to(device)
        start = torch.zeros_like(ball.centre)  # The same for every epoch.
        with exact_fp32():
            found = training_examples(model, ball, _ATTACK_STEPS, lambda z: margins(z, y), start)
        return found.cpu()
