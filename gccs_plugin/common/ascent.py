"""Projected gradient ascent: the one loop behind the audit and adversarial training."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from .gradients import has_inference_tensors, is_quantised, without_reentrant_checkpoints
from .modules import in_mode
from .norms import Ball
from .outputs import logits_in

# From points to the values to raise, and to a mask of the points that go on (None for all).
Score = Callable[[Tensor], tuple[Tensor, Tensor | None]]
# A number, or a function from the gradient to a size for each point.
StepSize = float | Callable[[Tensor], Tensor]


@torch.enable_grad()  # A validation loop asks for the loss under no_grad.
def ascend(ball: Ball, start: Tensor, step_sizes: Iterable[StepSize], score: Score) -> Tensor:
    """Return where the points that went on to the end have come to.

    Steps follow the gradient's direction only, so the scale of the score has no effect.
    """
    points = start
    for size in step_sizes:
        points = points.detach().requires_grad_()
        values, going = score(points)
        if going is not None and not going.any():
            return points.detach()[:0]
        (gradient,) = torch.autograd.grad(values.sum(), points)
        points = points.detach()
        if going is not None and not going.all():
            ball, points, gradient = ball[going], points[going], gradient[going]
        direction = ball.norm.steepest(gradient, points)
        if callable(size):
            points = ball.project(points + size(gradient) * direction)
        else:
            points = ball.project(points.add(direction, alpha=size))
    return points


def training_examples(
    model: nn.Module,
    ball: Ball,
    steps: int,
    score: Callable[[Tensor], Tensor],
    noise: Tensor | None = None,
) -> Tensor:
    """Raise a score of the model's eval-mode outputs, from the images plus random `noise`."""
    if has_inference_tensors(model):
        raise ValueError(
            "The model was built under torch.inference_mode(), so it cannot be trained. Build it "
            "outside, or use copy.deepcopy(model)."
        )
    if is_quantised(model):
        raise ValueError("The model is quantised, so it has no gradients to train or attack with.")
    if noise is None:
        noise = ball.norm.noise(ball.centre, ball.eps)
    # Madry et al.'s 2.5 eps in all, and Wong et al.'s 1.25 eps for a single step.
    sizes = [ball.eps * min(2.5 / steps, 1.25)] * steps

    def scored(points: Tensor) -> tuple[Tensor, None]:
        try:
            output = model(points)
        except AssertionError as error:
            if not any(isinstance(part, torch.fx.GraphModule) for part in model.modules()):
                raise
            raise ValueError(
                f"The model was exported for other shapes ({error}). Export it with dynamic_shapes."
            ) from error
        values = score(logits_in(output, model))
        if not values.requires_grad:
            raise ValueError("Adversarial training needs gradients; the model's outputs have none.")
        return values, None

    with (
        torch.inference_mode(False),
        in_mode(model, training=False),
        without_reentrant_checkpoints(),
    ):
        return ascend(ball, ball.project(ball.centre + noise), sizes, scored)
