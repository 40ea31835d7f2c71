"""The recipes' own loss: on adversarial examples, and close to the given model's features."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from gccs_plugin.adversarial_training.methods import pgd_at, pgd_examples, plain_step
from gccs_plugin.threat_models.norms import Ball
from gccs_plugin.torch_guards.modules import in_mode

_LABEL_SMOOTHING, _FEATURE_WEIGHT = 0.1, 10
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

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Its weights alone, since a pruned or weight-normalised model cannot be copied.
        named = *model.named_parameters(), *model.named_buffers()
        self._given = {name: value.detach().clone() for name, value in named}
        self._latest: Tensor | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        head = _last_layer(self._model)
        with head.register_forward_pre_hook(self._keep) if head else nullcontext():
            yield

    def distance(self, x: Tensor) -> Tensor | float:
        """From the model's latest features to the given model's for `x`, relative to their size."""
        if (trained := self._taken()) is None:  # A traced or exported graph shows no layers.
            return 0.0
        with torch.no_grad(), in_mode(self._model, training=False):
            functional_call(self._model, self._given, x.clone())
        given = self._taken()
        if given is None or given.shape != trained.shape:  # A head that serves training alone.
            return 0.0
        return (trained - given).square().mean() / given.square().mean().clamp_min(1e-12)

    def _keep(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._latest = inputs[0].to(torch.float32, copy=True) if inputs else None

    def _taken(self) -> Tensor | None:
        features, self._latest = self._latest, None
        return features


def hardening_loss(
    model: nn.Module, ball: Ball, y: Tensor, steps: int, anchor: Anchor, clean_share: float
) -> Tensor:
    step = plain_step(partial(cross_entropy, label_smoothing=_LABEL_SMOOTHING))
    loss = pgd_at(model, ball, y, step, partial(overreaching_examples, steps=steps)).loss
    loss = loss + _FEATURE_WEIGHT * anchor.distance(ball.centre)
    return loss.lerp(step(model, ball.centre, y).loss, clean_share) if clean_share else loss


def _last_layer(model: nn.Module) -> nn.Module | None:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return layers[-1] if layers else None
