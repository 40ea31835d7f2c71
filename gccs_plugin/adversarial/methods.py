"""The methods of adversarial training that `robust_loss`, the table and hardening share."""

from collections.abc import Callable, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, kl_div, pad

from .._support.devices import uncompiled
from .._support.gradients import call_without_checkpoints
from .._support.networks import in_mode, logits_in
from ..simplex import DEFAULT_MEAN
from .ascent import Steps, training_examples
from .norms import Ball

T = TypeVar("T")


class _Bound(nn.Module, Generic[T]):
    """Lets one `functional_call` cover a loss that calls the model several times."""

    def __init__(self, model: nn.Module, work: Callable[[nn.Module], T]) -> None:
        super().__init__()
        self.model, self.work = model, work

    def forward(self) -> T:
        return self.work(self.model)


def with_perturbed_weights(model: nn.Module, work: Callable[[nn.Module], T], size: float) -> T:
    """Return `work(model)`, with each weight matrix moved up the loss by `size` of its norm.

    This is adversarial weight perturbation (Wu, Xia and Wang 2020), with one ascent step. `work`
    returns the loss, or a tuple that ends in it. The weights themselves never change, and they get
    the gradient of the moved ones.
    """
    if not size:
        return work(model)
    bound = _Bound(model, work)
    weights = {
        name: weight
        for name, weight in bound.named_parameters()
        if weight.ndim > 1 and weight.requires_grad
    }
    with uncompiled():
        gradients = _gradients(bound, weights)
        moved = {
            name: weight + gradient * (size * weight.detach().norm() / _length(gradient))
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        return functional_call(bound, moved)


@torch.enable_grad()
def _gradients(bound: nn.Module, weights: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Take the gradients on copies, so that batch norm's statistics see each batch once."""
    copies = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    buffers = {name: buffer.clone() for name, buffer in bound.named_buffers()}
    result = functional_call(bound, copies | buffers)
    loss = result[-1] if isinstance(result, tuple) else result
    return torch.autograd.grad(loss.sum(), list(copies.values()), materialize_grads=True)


def _length(gradient: Tensor) -> Tensor:
    return gradient.norm().clamp_min(1e-20)


Criterion = Callable[[Tensor, Tensor], Tensor]

_IGNORED = -100


class Forward(NamedTuple):
    """Holds a training pass's outputs, the criterion's value, and the loss with added terms."""

    z: Tensor
    fit: Tensor
    loss: Tensor


Step = Callable[[nn.Module, Tensor, Tensor], Forward]  # It takes a model, images and labels.
Adversary = Callable[[nn.Module, Ball, Tensor], Tensor]  # It returns images in the ball.


def plain_step(criterion: Criterion) -> Step:
    """Return a training step that applies `criterion` to the model's logits, with no attack."""

    def step(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
        z = _logits(model, x)
        fit = criterion(z, y)
        return Forward(z, fit, fit)

    return step


def pgd_at(
    model: nn.Module, ball: Ball, y: Tensor, step: Step, adversary: Adversary, awp: float = 0
) -> Forward:
    """Run the training pass on adversarial examples, in place of the clean images.

    This is adversarial training as in Madry et al. (2018).
    """
    attacked = adversary(model, ball, y)
    return with_perturbed_weights(model, lambda model: step(model, attacked, y), awp)


def trades(
    model: nn.Module,
    ball: Ball,
    y: Tensor,
    step: Step,
    *,
    steps: Steps,
    beta: float,
    awp: float = 0,
    is_summed: bool = False,
) -> Forward:
    """Run the clean pass, and add the KL divergence under attack (TRADES, Zhang et al. 2019).

    The divergence is reduced over the batch as the loss is.
    """
    x = ball.centre
    attacked = _trades_examples(model, Ball(x.detach(), ball.eps, ball.norm), steps)

    def both(model: nn.Module) -> Forward:
        z, fit, loss = step(model, x, y)
        # A second call of this wrapper would overwrite buffers that the first one's gradient needs.
        inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        kl = _divergence(z, _logits(inner, attacked))
        if loss.ndim:
            return Forward(z, fit, loss + beta * kl.view(-1, *[1] * (loss.ndim - 1)))
        return Forward(z, fit, loss + beta * (kl.sum() if is_summed else kl.mean()))

    return with_perturbed_weights(model, both, awp)


def pgd_examples(
    model: nn.Module,
    ball: Ball,
    y: Tensor,
    steps: Steps,
    criterion: Criterion = cross_entropy,
    *,
    in_eval_mode: bool = True,
    noise: Tensor | None = None,
) -> Tensor:
    """Find images that raise cross-entropy, or the criterion if the labels are not classes.

    Smoothed and squared losses would also rise when a model grows surer of the right class.
    """
    # Outputs at distant GCCS targets would saturate the softmax, and leave no gradient.
    temperature = getattr(criterion, "target_mean", DEFAULT_MEAN) / DEFAULT_MEAN

    def score(z: Tensor) -> Tensor:
        z = z.to(torch.promote_types(z.dtype, torch.float32))
        if z.ndim == 2 and z.shape[1] > 1:
            logits = z if temperature == 1 else z / temperature
            if y.ndim == 1 and not y.is_floating_point():
                # A label that is out of range is left for the criterion to ignore or to report.
                labels, ignored = y.long(), getattr(criterion, "ignore_index", _IGNORED)
                labels = labels.where((labels >= 0) & (labels < z.shape[1]), ignored)
                return cross_entropy(logits, labels, ignore_index=ignored)
            if y.shape == z.shape:
                return cross_entropy(logits, y.to(z.dtype))
        return criterion(z, y)

    return training_examples(model, ball, steps, score, noise, in_eval_mode=in_eval_mode)


def _trades_examples(model: nn.Module, ball: Ball, steps: Steps) -> Tensor:
    # Both sides of the attack's divergence are in eval mode. With batch norm, a train-mode
    # p(x) differs from p(x') before any step, and the attack would climb that difference.
    with (
        torch.no_grad(),
        in_mode(model, training=False),
        # Autocast would cache the weights that it casts here, without their gradient.
        torch.autocast(
            kind := ball.centre.device.type,
            enabled=torch.is_autocast_enabled(kind),
            cache_enabled=False,
        ),
    ):
        fixed = logits_in(model(ball.centre), model)
    noise = 1e-3 * torch.randn_like(ball.centre)  # The divergence has no gradient at x itself.
    return training_examples(model, ball, steps, lambda z: _divergence(fixed, z).mean(), noise)


def _divergence(z: Tensor, other: Tensor) -> Tensor:
    """Return KL(softmax z ‖ softmax other) for each image. A lone logit is paired with zero."""
    if z.numel() == len(z):
        z, other = (pad(logit.reshape(-1, 1), (1, 0)) for logit in (z, other))
    dtype = torch.promote_types(z.dtype, torch.float32)
    first, second = z.log_softmax(1, dtype), other.log_softmax(1, dtype)
    return kl_div(second, first, reduction="none", log_target=True).sum(dim=1)


def _logits(model: nn.Module, x: Tensor) -> Tensor:
    return logits_in(call_without_checkpoints(model, x), model)
