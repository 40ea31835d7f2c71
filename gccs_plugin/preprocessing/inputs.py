"""What a backbone expects of its images: size, normalisation and patches."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..torch_guards.modules import first_convolution

Statistics = tuple[Sequence[float] | Tensor | float, Sequence[float] | Tensor | float]
NormalizeOption = Statistics | Literal[False] | None

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class Normalize(nn.Module):
    """(x - mean) / std for each channel, inside the model so that attacks see [0, 1] pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        try:
            mean, std = torch.broadcast_tensors(
                *(torch.as_tensor(part, dtype=torch.float32).view(-1, 1, 1) for part in statistics)
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                "normalize must be False or (mean, std), each one number or one for each "
                f"channel; got {statistics!r}."
            ) from error
        if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
            raise ValueError(f"normalize needs a finite mean and std above 0; got {statistics!r}.")
        if mean.abs().max() > 1 or std.max() > 1:
            raise ValueError(
                f"normalize is for images in [0, 1]; got {statistics!r}. Divide statistics of "
                "0–255 pixels by 255."
            )
        self.register_buffer("mean", mean.clone())
        self.register_buffer("std", std.clone())

    def forward(self, x: Tensor) -> Tensor:
        return (self._checked(x) - self.mean).div_(self.std)

    def undo(self, x: Tensor) -> Tensor:
        return self._checked(x) * self.std + self.mean

    def _checked(self, x: Tensor) -> Tensor:
        channels = len(self.mean)
        if channels > 1 and (x.ndim != 4 or x.shape[1] != channels):
            raise ValueError(
                f"The mean and std are for N×{channels}×H×W images; got shape {tuple(x.shape)}."
            )
        return x


def is_hugging_face(module: nn.Module) -> bool:
    """Whether this is one of transformers' models, without importing it."""
    return any(
        kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def image_processor(model: nn.Module) -> Any | None:
    """That of a Hugging Face model, from where the model came from; None for a fresh one."""
    source = getattr(model, "name_or_path", None) if is_hugging_face(model) else None
    if not source:
        return None
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read the image processor of {source}, which says how images are normalised. "
            "Give the mean and std yourself."
        ) from error


def processor_statistics(processor: Any) -> Statistics | Literal[False]:
    normalises = getattr(processor, "do_normalize", False)
    return (processor.image_mean, processor.image_std) if normalises else False


def declared_statistics(backbone: nn.Module) -> Statistics | Literal[False]:
    config = getattr(backbone, "pretrained_cfg", None) or {}
    if "mean" in config and "std" in config:
        mean, std = config["mean"], config["std"]
    elif processor := image_processor(backbone):
        return processor_statistics(processor)
    elif getattr(backbone, "transform_input", False):
        mean, std = _IMAGENET  # torchvision's transform_input starts by undoing these.
    else:
        return False
    stem = first_convolution(backbone)
    channels = getattr(backbone, "in_chans", None) or (stem.in_channels if stem else len(mean))
    if channels == len(mean):
        return mean, std
    if channels == 1:
        return sum(mean) / len(mean), sum(std) / len(std)
    raise ValueError(
        f"The backbone declares statistics for {len(mean)} channels, but its stem takes "
        f"{channels}. Pass normalize=(mean, std) or normalize=False."
    )


def fixed_size(backbone: nn.Module) -> tuple[int, int] | None:
    """The image size that a transformer was built for; pretrained_cfg ignores img_size=."""
    for part in backbone.modules():
        size = getattr(part, "img_size", None) or getattr(part, "image_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def likely_shape(backbone: nn.Module) -> tuple[int, int, int]:
    """An image shape that a stock backbone accepts. Only ever used for a trial run."""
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


def warn_if_already_scaled(x: Tensor) -> None:
    # The slack admits noise augmentation and attacks that step outside before they clip.
    if x.numel() and (x.min() < -0.5 or x.max() > 1.5):
        warnings.warn(
            "The model normalises its own input and expects images in [0, 1]; this batch spans "
            f"{x.min().item():.3g} to {x.max().item():.3g}. Remove Normalize from the data "
            "pipeline, or wrap with normalize=False.",
            stacklevel=3,
        )
