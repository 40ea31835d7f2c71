"""Taking a model's gradient with respect to its images, or saying why it has none."""

import re

import torch
from torch import Tensor, nn

from gccs_plugin._support.gradients import is_quantised

from .memory import is_out_of_memory

_CUT = "autograd does not lead from its outputs to the images"


_NO_DERIVATIVE = re.compile("derivative for .* is not implemented|no autograd formula")


def gradient_of(values: Tensor, points: Tensor, *, keeps_graph: bool = False) -> Tensor:
    """Return the gradient of the sum of `values`, or zeros if they do not depend on `points`."""
    if not values.requires_grad:
        return torch.zeros_like(points)
    return torch.autograd.grad(values.sum(), points, None, keeps_graph, materialize_grads=True)[0]


def gradient_failure(model: nn.Module, images: Tensor) -> str | None:
    """Return why a model that runs on these images has no gradient, or None if it has one.

    Any other error of its backward pass is raised, since a weaker attack would hide it.
    """
    cause = _lack_of_gradient(model, images.clone().requires_grad_())
    return "it is quantised" if cause and is_quantised(model) else cause


def _lack_of_gradient(model: nn.Module, points: Tensor) -> str | None:
    try:
        total = model(points)[:, -1].sum()
    except RuntimeError as error:  # The model runs only on images that do not require a gradient.
        if is_out_of_memory(error):
            raise
        return _first_line(error)
    if not total.requires_grad:
        return _CUT
    try:
        (gradient,) = torch.autograd.grad(total, points, allow_unused=True)
    except RuntimeError as error:
        # These words mean that the derivative exists, but not for this dtype or device.
        lacks_kernel = "not implemented for" in str(error)
        is_undefined = isinstance(error, NotImplementedError) and not lacks_kernel
        if not (is_undefined or _NO_DERIVATIVE.search(str(error))):
            raise
        return _first_line(error)
    return _CUT if gradient is None else None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
