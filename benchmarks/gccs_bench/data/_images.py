"""Image files, decoded as they are needed."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from ..progress import track
from ._dataset import Facts, image_digest

MAX_SIDE = 512  # Of what a network is given, unless it asks for more itself.
MAX_FILE_PIXELS = 80_000_000
MAX_ASPECT = 200
_QUARTER_TURNS = (5, 6, 7, 8)  # EXIF orientations.

Size = tuple[int, int]
Resize = Callable[[Image.Image], Tensor]


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]
    shape: tuple[int, int, int] = (3, 1, 1)
    resize: Resize | None = None  # A model's own, from an RGB image to pixels in [0, 1].
    content: str = ""
    _facts: dict[int, Facts] = field(default_factory=dict)

    def read(self, positions: Tensor) -> Tensor:
        images = map(self._converted, positions.tolist())
        if self.resize is not None:
            return torch.stack(list(map(self.resize, images)))
        return torch.from_numpy(np.stack(list(map(self._fitted, images)))).permute(0, 3, 1, 2)

    def digest(self) -> str:
        return self.content

    def facts(self, positions: Tensor) -> list[Facts]:
        for at in track([at for at in positions.tolist() if at not in self._facts], "Checking"):
            self._decode(at)
        return [self._facts[at] for at in positions.tolist()]

    def sizes(self, positions: Tensor) -> Counter[Size]:
        """Upright, from the headers alone. It refuses a file that is too large to decode."""
        sizes: Counter[Size] = Counter()
        for at in positions.tolist():
            with _opened(self.paths[at]) as image:
                # The base class's method, since a PNG's own would decode the whole image.
                turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
                turned = turn in _QUARTER_TURNS and image.format != "TIFF"  # Already upright.
                sizes[image.size if turned else (image.height, image.width)] += 1
        return sizes

    def any_colour(self, positions: Tensor) -> bool:
        return any(self.facts(at)[0].coloured for at in positions.split(1))

    def inspected(self, size: Size | None) -> "ImageFiles":
        """Decode each image once, so that a broken one is named before any training."""
        everything = torch.arange(len(self.paths))
        check_size(size, self.sizes(everything))
        sizes: Counter[Size] = Counter()
        content = hashlib.sha256()
        for at in track(range(len(self.paths)), "Checking"):
            pixels = self._decode(at)
            content.update(pixels.tobytes())
            sizes[pixels.shape[0], pixels.shape[1]] += 1
        height, width = size or sizes.most_common(1)[0][0]
        shape = 3 if self.any_colour(everything) else 1, height, width
        return replace(self, shape=shape, content=content.hexdigest())

    def _decode(self, at: int) -> np.ndarray:
        with _opened(self.paths[at]) as image:
            deep, pixels = image.mode.startswith("I;16"), np.asarray(_plain(image).convert("RGB"))
        low, high = int(pixels.min()) / 255, int(pixels.max()) / 255
        coloured = bool((pixels != pixels[..., :1]).any())
        self._facts[at] = Facts(image_digest(pixels), low, high, coloured, deep)
        return pixels

    def _converted(self, at: int) -> Image.Image:
        with _opened(self.paths[at]) as image:
            plain, mode = _plain(image), "L" if self.shape[0] == 1 else "RGB"
            return plain if plain.mode == mode else plain.convert(mode)

    def _fitted(self, image: Image.Image) -> np.ndarray:
        _, height, width = self.shape
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(height, width, -1)


def check_size(asked: Size | None, found: Counter[Size]) -> None:
    if asked and max(asked) > MAX_SIDE:
        raise ValueError(f"--image-size can be at most {MAX_SIDE}; got {max(asked)}.")
    if not asked and max(largest := max(found, key=max)) > MAX_SIDE:
        raise ValueError(
            f"An image of {largest[0]}×{largest[1]} is larger than the limit of {MAX_SIDE} pixels "
            "a side. Pass --image-size."
        )


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        Image.init()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            # Pillow hands EPS to Ghostscript, which would run the file as a program.
            opened = Image.open(path, formats=[name for name in Image.ID if name != "EPS"])
        with opened as image:
            width, height = image.size
            if width * height > MAX_FILE_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(
                    f"it is {height}×{width}, past the limit of {MAX_FILE_PIXELS:,} pixels or of "
                    f"{MAX_ASPECT} to 1."
                )
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _plain(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a channel and opaque."""
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # Phones add a preview.
        raise ValueError("it has several frames. Save the one that you mean.")
    ImageOps.exif_transpose(image, in_place=True)  # It also loads the pixels.
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range. Save it with 8 or 16 bits.")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
