"""Decoding image files, in several threads, and keeping them in memory for training."""

import hashlib
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from PIL import ExifTags, Image, TiffImagePlugin
from torch import Tensor

from gccs_plugin._support.preprocessing import ResizeMode, Resizing, Size

from ..options.sections import FileFormat
from ..rendering.progress import Meter
from .dataset import Facts, lossless_facts, resized_together
from .duplicates import sketch

MAX_FILE_PIXELS = 80_000_000
MAX_ASPECT = 200
FULL_DEPTH = 16
_UPRIGHT = {  # By EXIF orientation.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_TOO_LARGE = Image.DecompressionBombError, Image.DecompressionBombWarning  # If warnings are errors.


class Header(NamedTuple):
    """Holds what an image file says about itself, before its pixels are decoded."""

    size: Size  # The height and width after any EXIF rotation.
    deep: bool  # Whether it has more than 8 bits a value.
    colour: bool
    has_alpha: bool
    unread_bands: bool


class Decoded(NamedTuple):
    """Holds a decoded image, and whether it had transparent pixels or lossy compression."""

    image: Image.Image  # It is upright and opaque. 16-bit grey is in mode F, from 0 to 1.
    transparent: bool
    lossy: bool


def read_header(path: Path) -> Header:
    """Read what the file's header says, and refuse a file that is too large to decode."""
    with _opened(path) as image:
        # A PNG's own getexif would decode the whole image, so call the base class's.
        turn = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = turn in _QUARTER_TURNS and image.format != "TIFF"  # Already upright.
        bands = getattr(image, "tag_v2", {}).get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        return Header(
            image.size if turned else (image.height, image.width),
            _is_deep_grey(image) or _is_deep_colour(image),
            Image.getmodebase(image.mode) != "L",
            image.has_transparency_data,
            bands > len(image.mode.removesuffix("X")),
        )


def decode(path: Path, choices: FileFormat) -> Decoded:
    """Decode an image file, apply its EXIF rotation and remove any alpha band."""
    bits = choices.bit_depth or FULL_DEPTH
    with _opened(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # Phones add a preview.
            raise ValueError("it has several frames. Save the one that you mean.")
        if bits != FULL_DEPTH and _is_deep_colour(image):
            raise ValueError(
                f"only the top 8 of its 16 bits of colour can be read, which loses most of {bits} "
                "bits. Scale it to the full range, or put the images in an .npz file."
            )
        image.load()
        is_deep, lossy = _is_deep_grey(image), _is_lossy(image, path)
        # ImageOps.exif_transpose would fail on writing a mistyped tag back.
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        upright = image if turn is None else image.transpose(turn)
        if is_deep:
            upright = _from_deep(np.asarray(upright), bits)
        elif image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no fixed range. Save it with 8 or 16 bits.")
        elif image.has_transparency_data:
            opaque = _opaque(upright.convert("RGBA"), choices.alpha, is_tiff=image.format == "TIFF")
            return Decoded(*opaque, lossy)
        return Decoded(upright, transparent=False, lossy=lossy)


def in_bytes(image: Image.Image) -> Image.Image:
    """Scale a 16-bit image to 8 bits. Pillow's own conversion would clip it instead."""
    if image.mode != "F":
        return image
    return Image.fromarray((np.asarray(image) * 255).round().astype(np.uint8))


def is_image(path: Path) -> bool:
    with suppress(ValueError), _opened(path):
        return True
    return False


def _formats() -> list[str]:
    """List the formats that Pillow may try, with the usual ones first."""
    Image.init()
    # Pillow hands EPS to Ghostscript, which would run the file as a program.
    return list(dict.fromkeys(name for name in ("JPEG", "PNG", *Image.ID) if name != "EPS"))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_formats()) as image:
            width, height = image.size
            if width * height > MAX_FILE_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(
                    f"it is {height}×{width}, past the limit of {MAX_FILE_PIXELS:,} pixels or of "
                    f"{MAX_ASPECT} to 1."
                )
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(
            f"Cannot read the image {path}: it is damaged, or has a format or bands that Pillow "
            "does not know. Save it as a PNG or JPEG of one or three bands, or remove it."
        ) from error
    except (OSError, ValueError, SyntaxError, *_TOO_LARGE) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":  # Pillow does not say which of its two codecs a file uses.
        return b"VP8L" not in path.read_bytes()
    is_jpeg_in_tiff = "jpeg" in str(image.info.get("compression"))
    return is_jpeg_in_tiff or image.format in ("JPEG", "MPO", "AVIF", "HEIF")


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")


def _is_deep_colour(image: Image.Image) -> bool:
    """Detect 16-bit colour. Pillow keeps the top 8 bits, and only its decoder shows the rest."""
    if image.mode not in ("RGB", "RGBA", "RGBX", "CMYK"):
        return False
    return any(
        f";16{order}" in str(tile[3]) for tile in getattr(image, "tile", ()) for order in "BLN"
    )


def _from_deep(values: np.ndarray, bits: int) -> Image.Image:
    white = 2**bits - 1
    if values.max() > white:
        raise ValueError(f"it has the value {values.max()}, which --bit-depth {bits} cannot hold.")
    return Image.fromarray(values.astype(np.float32) / np.float32(white))


def _opaque(image: Image.Image, alpha: str | None, *, is_tiff: bool) -> tuple[Image.Image, bool]:
    """Return the image without its alpha band, and whether any pixel was transparent."""
    transparent = bool(np.asarray(image.getchannel("A")).min() < 255)
    if alpha == "drop" or not transparent:
        return image.convert("RGB"), transparent
    if alpha is None and is_tiff:
        raise ValueError(
            "its fourth band may be opacity or data, such as near infrared. Pass --alpha drop to "
            "leave that band out, or --alpha white to put the image over white."
        )
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image), True


T = TypeVar("T")

MOST_CACHED_BYTES = 2 * 2**30  # This holds 14,000 colour images of 224 pixels a side.
MAX_SIDE = 512  # Larger images need --image-size, or a network that asks for them.
_DEPTH_SAMPLE = 200  # This many 16-bit files are decoded to check their depth. More are slower.
_MOST_THREADS = 8  # More would only wait for the interpreter lock.


@dataclass(frozen=True)
class ImageFiles:
    """Reads image files, which it decodes and resizes on demand and may keep in memory."""

    paths: list[Path]
    choices: FileFormat = field(default_factory=FileFormat)
    bands: int = 3  # With `resizing`, it gives the shape in which images are read.
    resizing: Resizing = field(default_factory=lambda: Resizing((1, 1)))
    content: str = ""  # A digest of all the images, which `inspected` sets.
    deep: bool = False  # Then pixels are read as floats, which lose none of the bits.
    _headers: dict[int, Header] = field(default_factory=dict)
    _facts: dict[int, Facts] = field(default_factory=dict)
    _sketches: dict[int, bytes] = field(default_factory=dict)
    # Decoded images by position, under the `_format` in which they were read. Copies share it.
    _cache: dict[object, dict[int, np.ndarray]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it without its caches, so that a spawned process does not get a copy of them."""
        return {name: {} if name.startswith("_") else value for name, value in vars(self).items()}

    def read(self, positions: Tensor) -> Tensor:
        cached, missing = self._cache.get(self._format, {}), self.uncached(positions)
        fresh = dict(zip(missing, _in_threads(self._read_one, missing), strict=True))
        images = [fresh[index] if index in fresh else cached[index] for index in positions.tolist()]
        batch = torch.from_numpy(np.stack(images))
        return batch if self.resizing.function else batch.permute(0, 3, 1, 2)

    def uncached(self, positions: Tensor) -> list[int]:
        cached = self._cache.get(self._format, {})
        return [index for index in positions.tolist() if index not in cached]

    def cache(self, positions: Tensor) -> None:
        """Keep as many of these images in memory as MOST_CACHED_BYTES allows."""
        if self._format not in self._cache:
            self._cache.clear()
        cached = self._cache.setdefault(self._format, {})
        room = MOST_CACHED_BYTES // self.read(positions[:1]).nbytes - len(cached)
        missing = self.uncached(positions)[: max(0, room)]
        images = _in_threads(self._read_one, missing, "Decoding images")
        cached.update(zip(missing, images, strict=True))

    def digest(self) -> str:
        return f"{self.content} squashed" if self.resizing.mode == "squash" else self.content

    def facts(self, positions: Tensor) -> list[Facts]:
        unknown = [index for index in positions.tolist() if index not in self._facts]
        for _ in _in_threads(self._inspect, unknown, "Checking images"):
            pass
        return [self._facts[index] for index in positions.tolist()]

    def are_readable(self, positions: Tensor) -> Tensor:
        """Find each image's facts, and return a mask of those that are not broken."""

        def attempt(index: int) -> bool:
            with suppress(ValueError):
                return index in self._facts or bool(self._inspect(index))
            return False

        found = _in_threads(attempt, positions.tolist(), "Checking images")
        return torch.tensor(list(found), dtype=torch.bool)

    def sketches(self, positions: Tensor) -> list[bytes]:
        self.facts(positions)
        return [self._sketches[index] for index in positions.tolist()]

    def stored_pixels(self, index: int) -> np.ndarray:
        return np.asarray(in_bytes(decode(self.paths[index], self.choices).image).convert("RGB"))

    def headers(self, positions: Tensor) -> list[Header]:
        for index in positions.tolist():
            if index not in self._headers:
                self._headers[index] = read_header(self.paths[index])
        return [self._headers[index] for index in positions.tolist()]

    def sizes(self, positions: Tensor) -> Counter[Size]:
        return Counter(header.size for header in self.headers(positions))

    def channels(self, positions: Tensor) -> int:
        return 3 if any(self.facts(index)[0].coloured for index in positions.split(1)) else 1

    def with_choices(self, choices: FileFormat) -> "ImageFiles":
        if choices == self.choices:
            return self
        return replace(self, choices=choices, _facts={}, _sketches={}, _cache={})

    def with_known_depth(self, positions: Tensor) -> "ImageFiles":
        """Check the depth of 16-bit files. They do not record it, so dark ones need --bit-depth."""
        headers = dict(zip(positions.tolist(), self.headers(positions), strict=True))
        deep = [index for index, header in headers.items() if header.deep]
        if deep and self.choices.bit_depth is None:
            sample = deep[:: math.ceil(len(deep) / _DEPTH_SAMPLE)]
            brightest = [_brightest(self.paths[index], self.choices) for index in sample]
            check_full_depth(brightest, f"files, such as {self.paths[deep[0]]},")
        return replace(self, deep=any(not headers[index].colour for index in deep))

    def inspected(self, size: Size | None) -> "ImageFiles":
        """Decode each image once, to name a broken one before any training, and to cache it."""
        everything = torch.arange(len(self.paths))
        check_size(size, self.choices.resize, sizes := self.sizes(everything))
        files = replace(
            self.with_known_depth(everything),
            bands=3 if any(header.colour for header in self.headers(everything)) else 1,
            resizing=Resizing(size or sizes.most_common(1)[0][0], self.choices.resize or "crop"),
        )
        room, content = MOST_CACHED_BYTES // files.read(everything[:1]).nbytes, hashlib.sha256()
        cached = self._cache.setdefault(files._format, {})

        def inspect_and_cache(index: int) -> np.ndarray:
            image, pixels = self._inspect(index)
            if index < room:
                is_ready = pixels.shape == (*files.resizing.size, files.bands) and not files.deep
                cached[index] = pixels if is_ready else files._fitted(image)
            return pixels

        for pixels in _in_threads(inspect_and_cache, range(len(self.paths)), "Checking images"):
            content.update(pixels.data)
        return replace(files, bands=self.channels(everything), content=content.hexdigest())

    def notes(self, positions: Tensor) -> Iterator[str]:
        """Yield sentences that say what was done to the bits and bands of these files."""
        headers, bits = self.headers(positions), self.choices.bit_depth or FULL_DEPTH
        if count := sum(header.deep and not header.colour for header in headers):
            rounded = ", and rounded to 8 bits for the model's own resizing"
            rounded = rounded if self.resizing.function else ""
            yield f"{count:,} 16-bit files are scaled from 0–{2**bits - 1}{rounded}."
        if count := sum(header.deep and header.colour for header in headers):
            yield f"Of {count:,} 16-bit colour files, the top 8 bits are read."
        if count := sum(header.unread_bands for header in headers):
            yield f"{count:,} files have more than three bands, and the extra bands are left out."
        if count := self.count_transparent(positions):
            done = "is left out" if self.choices.alpha == "drop" else "puts them over white"
            yield f"{count:,} files have a fourth (alpha) band, which {done}. See --alpha."

    def count_transparent(self, positions: Tensor) -> int:
        rows = [row for row, header in enumerate(self.headers(positions)) if header.has_alpha]
        return sum(facts.transparent for facts in self.facts(positions[rows]))

    @property
    def _format(self) -> tuple[int, Resizing, bool]:
        return self.bands, self.resizing, self.deep

    def _inspect(self, index: int) -> tuple[Image.Image, np.ndarray]:
        """Record the image's facts and sketch. Return it, and its pixels as H×W×3 bytes."""
        image, transparent, lossy = decode(self.paths[index], self.choices)
        pixels = np.asarray(image if image.mode == "RGB" else in_bytes(image).convert("RGB"))
        self._sketches[index] = sketch(pixels)
        facts = lossless_facts(np.atleast_3d(np.asarray(image)) if image.mode == "F" else pixels)
        self._facts[index] = facts._replace(
            # The middle row nearly always shows any colour, and is much faster to check.
            coloured=_has_colour(pixels[len(pixels) // 2]) or _has_colour(pixels),
            transparent=transparent,
            lossless_size=None if lossy else facts.lossless_size,
        )
        return image, pixels

    def _read_one(self, index: int) -> np.ndarray:
        """Return C×H×W values from a model's own pipeline, and otherwise H×W×C."""
        image = decode(self.paths[index], self.choices).image
        if self.resizing.function is None:
            return self._fitted(image)
        return resized_together([in_bytes(image)], self.bands, self.resizing)[0].numpy()

    def _fitted(self, image: Image.Image) -> np.ndarray:
        mode = "L" if self.bands == 1 else "RGB"
        if image.mode not in ("F", mode):
            image = image.convert(mode)
        pixels = np.atleast_3d(np.asarray(self.resizing.scaled(image)))
        if image.mode == "F":
            return pixels.clip(0, 1).repeat(self.bands, axis=2)
        return pixels / np.float32(255) if self.deep else pixels


def _in_threads(
    work: Callable[[int], T], positions: Sequence[int], description: str | None = None
) -> Iterator[T]:
    """Yield the results in order, with few in memory at once. A description shows the progress.

    Pillow releases the interpreter lock while it decodes and resizes. Unlike processes, threads
    start at once on every system. There are as many as torch has, which is one in a worker.
    """
    threads = min(_MOST_THREADS, torch.get_num_threads(), len(positions))
    meter = Meter(description or "", len(positions) if description else 0)
    with meter, ThreadPoolExecutor(max(1, threads)) as pool:
        pending: deque[Future[T]] = deque()
        for done, index in enumerate(positions):
            if threads > 1:
                ahead = positions[done + len(pending) : done + 2 * threads]
                pending.extend(pool.submit(work, later) for later in ahead)
            yield pending.popleft().result() if pending else work(index)
            meter.advance(1)


def _has_colour(pixels: np.ndarray) -> bool:
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return bool((red != green).any() or (red != blue).any())


def _brightest(path: Path, choices: FileFormat) -> float:
    image = decode(path, choices).image
    return float(np.asarray(image).max()) / (1 if image.mode == "F" else 255)


def check_full_depth(brightest: list[float], what: str) -> None:
    """Refuse 16-bit images that seem to use fewer bits, given each one's maximum in [0, 1]."""
    usual = median(brightest)
    if max(brightest) > 1 / 2 and usual > 1 / 4:
        return
    largest = round((2**FULL_DEPTH - 1) * (max(brightest) if max(brightest) <= 1 / 2 else usual))
    bits = max(8, largest.bit_length())
    raise ValueError(
        f"The 16-bit {what} reach only about {largest:,} of 65,535, so they may hold {bits} bits. "
        f"Pass --bit-depth {bits} if {2**bits - 1:,} is white, or --bit-depth 16 if they are dark."
    )


def check_size(asked: Size | None, mode: ResizeMode | None, found: Counter[Size]) -> None:
    """Refuse mixed sizes under `--resize none`, and very large images without `--image-size`."""
    if mode == "none" and len(sizes := list(dict.fromkeys(filter(None, [asked, *found])))) > 1:
        raise ValueError(
            "--resize none needs images of one size, but {}×{} and {}×{} differ. Pass --resize "
            "crop or --resize squash.".format(*sizes[0], *sizes[1])
        )
    if not asked and max(largest := max(found, key=max)) > MAX_SIDE:
        raise ValueError(
            f"An image of {largest[0]}×{largest[1]} is larger than the limit of {MAX_SIDE} pixels "
            "a side. Pass --image-size."
        )


def resizing_note(resizing: Resizing, found: Counter[Size]) -> str:
    """Return a phrase that says how images of the `found` sizes are resized."""
    if resizing.function is None and set(found) == {resizing.size}:
        return "not resized"
    return f"by {resizing.description} (--resize {resizing.mode})"
