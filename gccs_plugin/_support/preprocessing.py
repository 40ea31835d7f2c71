"""The steps between an image and a network's input: resizing and normalisation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

Statistics = tuple[Sequence[float] | Tensor | float, Sequence[float] | Tensor | float]
Numbers = tuple[float, ...]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def checked_statistics(statistics: Statistics) -> tuple[Numbers, Numbers]:
    """Check a user's mean and std, and return them with as many numbers in each."""
    try:
        mean, std = torch.broadcast_tensors(
            *(
                torch.as_tensor(part, dtype=torch.float64, device="cpu").flatten()
                for part in statistics
            )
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
    return tuple(mean.tolist()), tuple(std.tolist())


class Normalize(nn.Module):
    """Computes (x - mean) / std for each channel, so that attacks see pixels in [0, 1].

    With `bgr`, the channels are reversed first.
    """

    mean: Tensor
    std: Tensor
    order: Tensor | None

    def __init__(self, mean: Numbers | Tensor, std: Numbers | Tensor, *, bgr: bool = False) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            column = torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
            self.register_buffer(name, column.clone())
        self.register_buffer("order", torch.tensor([2, 1, 0]) if bgr else None)

    @classmethod
    def stored_in(cls, state: Mapping[str, Tensor], prefix: str) -> "Normalize | None":
        if f"{prefix}mean" not in state or f"{prefix}std" not in state:
            return None
        return cls(state[f"{prefix}mean"], state[f"{prefix}std"], bgr=f"{prefix}order" in state)

    def forward(self, x: Tensor) -> Tensor:
        scaled = (self._reordered(self._checked(x)) - self.mean).div_(self.std)
        return scaled.to(x.dtype) if x.is_floating_point() else scaled  # Half weights need this.

    def undo(self, x: Tensor) -> Tensor:
        return self._reordered(self._checked(x) * self.std + self.mean)

    def _reordered(self, x: Tensor) -> Tensor:
        order = self.order
        return x if order is None else x.index_select(1, order)

    def _checked(self, x: Tensor) -> Tensor:
        order = self.order  # TorchScript can rule out None only for a local name.
        channels = len(self.mean) if order is None else len(order)
        if channels > 1 and (x.ndim != 4 or x.shape[1] != channels):
            raise ValueError(
                f"The normalisation is for N×{channels}×H×W images; got shape {list(x.shape)}."
            )
        return x


Size = tuple[int, int]
Resize = Callable[[Image.Image], Tensor]  # It returns C×H×W pixels in [0, 1].
ResizeMode = Literal["crop", "squash", "none"]

_MEANINGS = {
    "crop": "bicubic scaling and a centre crop",
    "squash": "bilinear scaling of the whole image",
    "none": "no resizing",
}


@dataclass(frozen=True)
class Resizing:
    """Says how images are resized. That precedes the attack, so eps applies to the result."""

    size: Size  # The size that a square image is given.
    mode: ResizeMode = "crop"
    function: Resize | None = None  # A model's own pipeline, which `mode` then only describes.
    pipeline: str | None = None  # The name of `function`, for reports.

    @property
    def description(self) -> str:
        return self.pipeline or _MEANINGS[self.mode]

    def scaled(self, image: Image.Image) -> Image.Image:
        """Resize by `mode`. To squash is what torchvision's `Resize((height, width))` does."""
        height, width = self.size
        if image.size == (width, height):
            return image
        if self.mode == "squash":
            return image.resize((width, height), Image.Resampling.BILINEAR)
        return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class Preprocessing:
    """Describes the steps before a network: resizing, BGR order if `bgr`, and normalisation."""

    statistics: tuple[Numbers, Numbers] | None = None  # Mean and std, in the network's order.
    bgr: bool = False
    source: str = field(default="", compare=False)  # Where the statistics came from.
    resizing: Resizing | None = field(default=None, compare=False)
    is_inside: bool = field(default=False, compare=False)  # The model normalises for itself.

    @classmethod
    def given(cls, statistics: Statistics | Literal[False] | None) -> "Preprocessing":
        if statistics is None or statistics is False:
            return cls()
        return cls(checked_statistics(statistics), source="as given")

    @property
    def changes_pixels(self) -> bool:
        return self.statistics is not None or self.bgr

    def normalize(self) -> Normalize:
        mean, std = self.statistics or ((0.0,), (1.0,))
        return Normalize(mean, std, bgr=self.bgr)

    def layer(self) -> nn.Module:
        return self.normalize() if self.changes_pixels else nn.Identity()

    def for_channels(self, channels: int) -> "Preprocessing":
        """Fit the statistics to the channels. A network adapted to grey images gets their mean."""
        if self.statistics is None or len(self.statistics[0]) == channels:
            return replace(self, bgr=self.bgr and channels == 3)
        mean, std = self.statistics
        if channels != 1:
            raise ValueError(
                f"The backbone declares statistics for {len(mean)} channels, but its stem takes "
                f"{channels}. Pass normalize=(mean, std) or normalize=False."
            )
        return replace(self, statistics=((fmean(mean),), (fmean(std),)), bgr=False)

    def to_dict(self) -> dict[str, Any]:
        mean, std = map(list, self.statistics) if self.statistics else (None, None)
        order = "bgr" if self.bgr else "rgb"
        return {"mean": mean, "std": std, "channel_order": order, "source": self.source or None}

    def __str__(self) -> str:
        text = "no normalisation"
        if self.statistics is not None:
            text = "mean {}, std {}".format(*map(numbers_text, self.statistics))
        return f"{text}, in BGR order" if self.bgr else text


def numbers_text(numbers: Numbers, separator: str = " ") -> str:
    return separator.join(f"{number:.4g}" for number in numbers)
