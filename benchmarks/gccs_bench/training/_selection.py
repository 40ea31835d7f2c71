"""Scores on held-out images, by which an epoch is chosen or a run is judged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin.threat_models.ascent import training_examples
from gccs_plugin.threat_models.margins import margins
from gccs_plugin.threat_models.norms import Ball, Norm
from gccs_plugin.torch_guards.kernels import exact_fp32
from gccs_plugin.torch_guards.memory import BatchSize
from gccs_plugin.torch_guards.modules import placement

from ..data import ImagesInMemory, Split, correct
from ..measures import accuracy_interval, class_weights

_ATTACK_STEPS = 10
_CONSTANT_SHARE = 0.95


def accuracy(right: Tensor, labels: Tensor, *, balanced: bool) -> float:
    weights = torch.from_numpy(class_weights(labels)) if balanced else 1.0
    return float((right.double() * weights).mean())


def collapse(z: Tensor, labels: Tensor, *, diverged: bool) -> str | None:
    """Return the reason why a model with these outputs has learnt nothing, or None if it has."""
    if diverged:
        return "its loss or a weight was not finite"
    if not z.isfinite().all():
        return "its outputs are not finite"
    predictions = z.argmax(dim=1)
    commonest = int(labels.bincount().max()) / len(labels)
    if commonest < _CONSTANT_SHARE <= int(predictions.bincount().max()) / len(labels):
        return "it nearly always predicts one class"
    chance = 1 / len(labels.unique())
    if chance < 1 and accuracy_interval((predictions == labels).numpy())[0] <= chance:
        return "it is no better than guessing"
    return None


@dataclass(frozen=True)
class RobustScore:
    """Measures accuracy under 10 steps of PGD on the margin, which a softmax cannot saturate."""

    validation: Split
    eps: float
    norm: Norm
    balanced: bool

    def __call__(self, model: nn.Module) -> float:
        images = self.validation
        batch = BatchSize.for_images(images.shape)
        attacked = torch.cat(
            batch.map(lambda rows: self._attacked(model, *images[rows].tensors()), len(images))
        )
        survived = correct(model, Split.whole(ImagesInMemory(attacked), images.labels))
        return accuracy(survived & correct(model, images), images.labels, balanced=self.balanced)

    def _attacked(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        device = placement(model)[0]
        ball, y = Ball(x.to(device), self.eps, self.norm), y.to(device)
        start = torch.zeros_like(ball.centre)  # Every epoch gets the same start.
        with exact_fp32():
            found = training_examples(model, ball, _ATTACK_STEPS, lambda z: margins(z, y), start)
        return found.cpu()
