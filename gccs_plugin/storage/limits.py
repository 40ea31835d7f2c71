"""What a file may ask for. docs/data.md states these limits."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

MAX_CLASSES = 100_000
MAX_IMAGE_VALUES = 3 * 2048 * 2048
# A stock network is built with heads that a checkpoint may have dropped.
_SPARE_WEIGHTS = 30_000_000


def check_classes(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"{source} has {count:,} classes; the limit is {MAX_CLASSES:,}.")


def check_image_shape(shape: Sequence[int], source: object) -> None:
    if min(shape) < 1 or math.prod(shape) > MAX_IMAGE_VALUES:
        raise ValueError(
            f"{source} has images of shape {tuple(shape)}; the limit is {MAX_IMAGE_VALUES:,} "
            "values an image."
        )


def outline(build: Callable[[], nn.Module]) -> nn.Module | None:
    """Build the network with shapes but no memory, or return None if it needs real values."""
    try:
        with torch.device("meta"):
            return build()
    except (RuntimeError, NotImplementedError):  # RegNet computes its widths with tensors.
        return None


def built_within(build: Callable[[], nn.Module], stored_values: int) -> nn.Module:
    """Build a network that a file names, unless it is far larger than the file's weights."""
    shapes = outline(build)
    size = 0 if shapes is None else sum(weight.numel() for weight in shapes.parameters())
    if size > 2 * stored_values + _SPARE_WEIGHTS:
        raise ValueError(
            f"It asks for a network of {size:,} weights, past the limit for a file that holds "
            f"{stored_values:,}."
        )
    return build()
