"""The two parts of the recipe's loss: its adversary, and the distillation of features."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_plugin.adversarial_training.methods import pgd_examples
from gccs_plugin.threat_models.norms import Ball

from ._given import copied

_LAST_STEP = 1.25  # This is in units of eps, as in the single step of Wong et al. (2020).
_MOST_EXCESS_PER_VALUE = 2.5 / 255  # A large budget is already as much as the images can bear.


def overreaching_examples(model: nn.Module, ball: Ball, y: Tensor, steps: int) -> Tensor:
    """Run PGD, and let its last step leave the ball for images that are still classified correctly.

    A network fits a few training images with no margin to spare, and unseen images then fall short
    of the budget. The nearest relative is MMA training (Ding et al., 2020), which searches for a
    budget for each image.
    """
    # The attack runs in train mode. At this learning rate, batch norm's running statistics lag
    # behind the weights, so an attack through them would aim at another network.
    points = pgd_examples(model, ball, y, max(1, steps - 1), in_eval_mode=False)
    if steps == 1:
        return points
    x, eps, norm = ball.centre, ball.largest_eps, ball.norm
    z = model(points.requires_grad_())
    (gradient,) = torch.autograd.grad(cross_entropy(z, y), points)
    excess = min(_LAST_STEP, _MOST_EXCESS_PER_VALUE / norm.spread_evenly(eps, x[0].numel()))
    radii = torch.where(z.argmax(dim=1) == y, norm.scaled(eps, 1 + excess), eps)
    wider = Ball(x, radii.view(-1, 1, 1, 1), norm)
    return norm.step(wider, points.detach(), gradient, _LAST_STEP * eps)


class FeatureDistillation:
    """Keeps the features close to the original model's, which it learnt from far more images.

    The features are the input of the layer `head`. FARE (Schlarmann et al., 2024) trains on this
    distance alone, whereas here it is added to cross-entropy.
    """

    def __init__(self, model: nn.Module, head: str) -> None:
        self._original = copied(model).eval()
        self._heads = model.get_submodule(head), self._original.get_submodule(head)
        self._latest: list[Tensor] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the features of each pass of either model, during the block."""

        # This is no method, since a copy of the model would copy its whole object with the hook.
        def keep(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._latest[:] = [inputs[0].to(torch.float32, copy=True)]

        trained, original = self._heads
        with trained.register_forward_pre_hook(keep), original.register_forward_pre_hook(keep):
            yield

    def distance(self, x: Tensor) -> Tensor:
        """Return the relative distance of the latest features from the original ones for `x`."""
        trained = self._latest.pop()
        with torch.no_grad():
            self._original(x)
        original = self._latest.pop()
        return (trained - original).square().mean() / original.square().mean().clamp_min(1e-12)
