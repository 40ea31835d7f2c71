"""Projected gradient ascent and the margin loss, for the audit and for training."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from .._support.devices import is_recurrent, without_cudnn
from .._support.gradients import call_without_checkpoints, has_inference_tensors, is_quantised
from .._support.networks import in_mode, logits_in
from .norms import Ball

# This is a number of equal steps, or each step's size in units of eps, for all images or for each.
Steps = int | Sequence[float | Tensor]

_FP16_SCALE = 16  # At this size, the outputs' gradient has room in fp16 to grow and to shrink.


def running_mean(gradient: Tensor, trend: Tensor | None, momentum: float) -> Tensor:
    """Update a moving average in which each gradient counts the same, whatever its size.

    Its nearest relative is the momentum of MI-FGSM (Dong et al. 2018).
    """
    gradient = gradient.nan_to_num(0, 0, 0)
    scale = gradient.abs().mean(dim=tuple(range(1, gradient.ndim)), keepdim=True)
    gradient.div_(scale.clamp_min_(1e-37))
    return gradient if trend is None else gradient.lerp_(trend, momentum)


def training_examples(
    model: nn.Module,
    ball: Ball,
    steps: Steps,
    score: Callable[[Tensor], Tensor],
    noise: Tensor | None = None,
    *,
    in_eval_mode: bool = True,
) -> Tensor:
    """Return images that raise `score` of the model's outputs, by PGD (Madry et al., 2018).

    The search starts from the clean images plus `noise`, which is random by default.
    """
    if has_inference_tensors(model):
        raise ValueError(
            "The model was built under torch.inference_mode(), so it cannot be trained. Build it "
            "outside, or use copy.deepcopy(model)."
        )
    if is_quantised(model):
        raise ValueError("The model is quantised, so it has no gradients to train or attack with.")
    if noise is None:
        noise = ball.norm.noise(ball.centre, ball.eps)
    if isinstance(steps, int):
        # Madry et al. take 2.5 eps in all, and Wong et al. take 1.25 eps for a single step.
        steps = [min(2.5 / steps, 1.25)] * steps

    def scored(points: Tensor) -> Tensor:
        try:
            output = call_without_checkpoints(model, points)
        except AssertionError as error:
            if not any(isinstance(part, torch.fx.GraphModule) for part in model.modules()):
                raise
            raise ValueError(
                f"The model was exported for other shapes ({error}). Export it with dynamic_shapes."
            ) from error
        z = logits_in(output, model)
        values = _scaled_for_fp16(score, z) if _ran_in_fp16(z) else score(z)
        if not values.requires_grad:
            raise ValueError("Adversarial training needs gradients; the model's outputs have none.")
        return values

    with (
        torch.inference_mode(mode=False),
        torch.enable_grad(),  # A validation loop asks for the loss under no_grad.
        in_mode(model, training=False) if in_eval_mode else nullcontext(),
        without_cudnn(wanted=is_recurrent(model)),
    ):
        points, trend = ball.project(ball.centre + noise).detach(), None
        for size in steps:
            tracked = points.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(scored(tracked).sum(), tracked)
            if ball.norm.momentum:
                gradient = trend = running_mean(gradient, trend, ball.norm.momentum)
            # A step follows only the gradient's direction, so the score's scale has no effect.
            points = ball.norm.step(ball, points, gradient, ball.largest_eps * size)
        return points


def _ran_in_fp16(z: Tensor) -> bool:
    kind = z.device.type
    is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
    return z.requires_grad and (is_cast or z.dtype == torch.float16)


def _scaled_for_fp16(score: Callable[[Tensor], Tensor], z: Tensor) -> Tensor:
    """Return a score whose gradients are scaled for each image, so that fp16 keeps them.

    A user's GradScaler never sees this pass, and the steps follow only a gradient's direction.
    """
    outputs = z.detach().float().requires_grad_()
    (gradient,) = torch.autograd.grad(score(outputs).sum(), outputs)
    rows = gradient.reshape(len(gradient) if gradient.ndim else 1, -1)
    rows = rows / rows.abs().amax(dim=1, keepdim=True).clamp_min(1e-37)
    # Where fp16 has rounded the score flat, any direction leads off the plateau.
    rows = rows.where(rows.any(dim=1, keepdim=True), torch.randn_like(rows))
    return z.float() * (_FP16_SCALE * rows.view_as(gradient))


def competing_outputs(z: Tensor, labels: Tensor) -> Tensor:
    """Return `z` with the output of each row's own class at minus infinity."""
    return z.scatter(1, labels[:, None], -math.inf)


def margins(
    z: Tensor, labels: Tensor, competitors: Tensor | None = None, *, softness: float = 0.0
) -> Tensor:
    """Return a competing class's output less the true one's, which is positive for a mistake.

    That is the best other class, unless `competitors` names it. `softness` softens the maximum.
    """
    if competitors is not None:
        competitor = z.gather(1, competitors[:, None]).squeeze(1)
    elif softness:
        competitor = softness * (competing_outputs(z, labels) / softness).logsumexp(dim=1)
    else:
        competitor = competing_outputs(z, labels).amax(dim=1)
    return competitor - z.gather(1, labels[:, None]).squeeze(1)
