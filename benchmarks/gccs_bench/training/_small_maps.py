"""Wide convolutions on maps of a few pixels, which a CPU runs faster as matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS, _MOST_PIXELS = 2**18, 16


@contextmanager
def small_maps_as_products(model: nn.Module) -> Iterator[None]:
    """oneDNN reorders the weights on each call, which there costs more than the arithmetic.

    The backward pass belongs inside too, since a checkpointed block then runs again.
    """
    layers = list(filter(_is_wide_on_a_cpu, model.modules()))
    for layer in layers:
        vars(layer)["_conv_forward"] = partial(_convolve, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["_conv_forward"]


def _is_wide_on_a_cpu(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(layer) is nn.Conv2d
        and layer.weight.is_cpu
        and layer.weight.numel() >= _LEAST_WEIGHTS
        and layer.groups == 1
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
    )


def _convolve(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    height, width = x.shape[-2:]
    if x.ndim != 4 or height * width > _MOST_PIXELS * layer.stride[0] * layer.stride[1]:
        return nn.Conv2d._conv_forward(layer, x, weight, bias)
    # Pixels are numbered from 1, so that the padding reads a row of zeros.
    above, beside = int(layer.padding[0]), int(layer.padding[1])
    numbers = torch.arange(1, height * width + 1).view(height, width)
    numbers = nn.functional.pad(numbers, (beside, beside, above, above))
    for axis, (size, stride, dilation) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    ):
        numbers = numbers.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    pixels = nn.functional.pad(x.permute(0, 2, 3, 1).flatten(1, 2), (0, 0, 1, 0))
    patches = pixels.index_select(1, numbers.flatten()).view(len(x), *numbers.shape[:2], -1)
    product = nn.functional.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias)
    output = product.permute(0, 3, 1, 2)
    return output.contiguous() if x.is_contiguous() else output
