"""The shape of the images that a backbone takes."""

import warnings
from collections.abc import Sequence

from torch import nn

from ..torch_guards.modules import first_convolution


def fixed_size(backbone: nn.Module) -> tuple[int, int] | None:
    """Return the image size that a transformer was built for. pretrained_cfg ignores img_size."""
    for part in backbone.modules():
        size = getattr(part, "img_size", None) or getattr(part, "image_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def likely_shape(backbone: nn.Module) -> tuple[int, int, int]:
    """Return an image shape that a library's backbone accepts, for a trial run."""
    stock = (part for part in backbone.modules() if hasattr(part, "pretrained_cfg"))
    backbone = next(stock, backbone)
    declared = (getattr(backbone, "pretrained_cfg", None) or {}).get("input_size", (3, 224, 224))
    stem = first_convolution(backbone)
    channels = getattr(backbone, "in_chans", None) or (stem.in_channels if stem else declared[0])
    height, width = fixed_size(backbone) or declared[1:]
    return channels, height, width


def warn_if_pixels_ignored(backbone: nn.Module, size: Sequence[int]) -> None:
    stem = first_convolution(backbone)
    if stem is None or stem.kernel_size != stem.stride or stem.padding not in ((0, 0), "valid"):
        return
    if any(getattr(part, "dynamic_img_pad", False) for part in backbone.modules()):
        return
    (height, width), (rows, columns) = size, stem.kernel_size
    seen = (height - height % rows) * (width - width % columns)
    if 0 < seen < height * width:
        warnings.warn(
            f"{rows}×{columns} patches ignore {1 - seen / (height * width):.0%} of a "
            f"{height}×{width} image. No attack can use those pixels, which flatters robustness. "
            "Choose a patch size that divides the image size.",
            stacklevel=3,
        )
