"""All the steps between an image and a network's input, as one object."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from PIL import Image, ImageOps
from torch import Tensor, nn

from .normalize import Normalize, Numbers, Statistics, checked_statistics

Size = tuple[int, int]
Resize = Callable[[Image.Image], Tensor]  # To C×H×W pixels in [0, 1].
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
    """An image is resized, its channels are reversed if `bgr`, and then it is normalised."""

    statistics: tuple[Numbers, Numbers] | None = None  # In the network's order of channels.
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
        return Normalize(mean, std, self.bgr)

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
