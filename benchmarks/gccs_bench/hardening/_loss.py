"""The parts of the recipes' own loss: the adversary, and the given model's features."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_plugin.adversarial_training.methods import pgd_examples
from gccs_plugin.threat_models.norms import Ball

from ._given import copied

_LAST_STEP = 1.25  # In units of eps.
_MOST_EXCESS_PER_VALUE = 2.5 / 255  # A large budget is already as much as the images can bear.


def overreaching_examples(model: nn.Module, ball: Ball, y: Tensor, steps: int) -> Tensor:
    """The last step may leave the ball for images that still stand.

    A network fits a few images with no margin to spare, and unseen images then fall short of it.
    """
    # In train mode: at this rate, batch norm's running statistics lag behind the weights, and an
    # attack through them would aim at another network.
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


class Anchor:
    """The given model's features, which hold what it learnt from far more images than are here."""

    def __init__(self, model: nn.Module, head: str) -> None:
        """The features are the input of the layer `head`."""
        self._given = copied(model).eval()
        self._heads = model.get_submodule(head), self._given.get_submodule(head)
        self._latest: list[Tensor] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        # A function, since a copy of the model would copy a method's whole object with its hook.
        def keep(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._latest[:] = [inputs[0].to(torch.float32, copy=True)]

        trained, given = self._heads
        with trained.register_forward_pre_hook(keep), given.register_forward_pre_hook(keep):
            yield

    def distance(self, x: Tensor) -> Tensor:
        """From the model's latest features to the given model's for `x`, relative to their size."""
        trained = self._latest.pop()
        with torch.no_grad():
            self._given(x)
        given = self._latest.pop()
        return (trained - given).square().mean() / given.square().mean().clamp_min(1e-12)
