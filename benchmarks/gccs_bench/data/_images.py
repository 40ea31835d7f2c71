"""Image files, decoded as they are needed."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gccs_plugin.preprocessing.steps import ResizeMode, Resizing, Size

from ..experiment import FileFormat
from ..rendering import track
from ._dataset import Facts, image_digest, resized_together
from ._decoding import FULL_DEPTH, Header, decode, in_bytes, read_header
from ._sketches import sketch

MAX_SIDE = 512  # Of what a network is given, unless the user or the network asks for more.
_DEPTH_SAMPLE = 200


@dataclass(frozen=True)
class ImageFiles:
    paths: list[Path]
    choices: FileFormat = field(default_factory=FileFormat)
    bands: int = 3  # With `resizing`, it gives the shape in which images are read.
    resizing: Resizing = field(default_factory=lambda: Resizing((1, 1)))
    content: str = ""
    deep: bool = False  # Then pixels are read as floats, which lose none of the bits.
    _headers: dict[int, Header] = field(default_factory=dict)
    _facts: dict[int, Facts] = field(default_factory=dict)
    _sketches: dict[int, bytes] = field(default_factory=dict)

    def read(self, positions: Tensor) -> Tensor:
        images = (decode(self.paths[at], self.choices).image for at in positions.tolist())
        if self.resizing.function is not None:
            pictures = (in_bytes(image).convert(self._mode) for image in images)
            return resized_together(pictures, self.bands, self.resizing)
        return torch.from_numpy(np.stack(list(map(self._fitted, images)))).permute(0, 3, 1, 2)

    def digest(self) -> str:
        return f"{self.content} squashed" if self.resizing.mode == "squash" else self.content

    def facts(self, positions: Tensor) -> list[Facts]:
        for at in track([at for at in positions.tolist() if at not in self._facts], "Checking"):
            self._decode(at)
        return [self._facts[at] for at in positions.tolist()]

    def sketches(self, positions: Tensor) -> list[bytes]:
        self.facts(positions)
        return [self._sketches[at] for at in positions.tolist()]

    def stored_pixels(self, at: int) -> np.ndarray:
        return np.asarray(in_bytes(decode(self.paths[at], self.choices).image).convert("RGB"))

    def headers(self, positions: Tensor) -> list[Header]:
        for at in positions.tolist():
            if at not in self._headers:
                self._headers[at] = read_header(self.paths[at])
        return [self._headers[at] for at in positions.tolist()]

    def sizes(self, positions: Tensor) -> Counter[Size]:
        return Counter(header.size for header in self.headers(positions))

    def channels(self, positions: Tensor) -> int:
        return 3 if any(self.facts(at)[0].coloured for at in positions.split(1)) else 1

    def with_choices(self, choices: FileFormat) -> "ImageFiles":
        if choices == self.choices:
            return self
        return replace(self, choices=choices, _facts={}, _sketches={})

    def with_known_depth(self, positions: Tensor) -> "ImageFiles":
        """A file does not say how many of its 16 bits a camera used, so dark ones need a flag."""
        headers = dict(zip(positions.tolist(), self.headers(positions), strict=True))
        deep = [at for at, header in headers.items() if header.deep]
        if deep and self.choices.bit_depth is None:
            sample = torch.tensor(deep[:: -(-len(deep) // _DEPTH_SAMPLE)])
            images = (decode(self.paths[at], self.choices).image for at in sample.tolist())
            check_full_depth(
                list(map(_brightest, images)), f"files, such as {self.paths[deep[0]]},"
            )
        return replace(self, deep=any(not headers[at].colour for at in deep))

    def inspected(self, size: Size | None) -> "ImageFiles":
        """Decode each image once, so that a broken one is named before any training."""
        everything = torch.arange(len(self.paths))
        check_size(size, self.choices.resize, self.sizes(everything))
        files, content = self.with_known_depth(everything), hashlib.sha256()
        sizes: Counter[Size] = Counter()
        for at in track(range(len(self.paths)), "Checking"):
            pixels = self._decode(at)
            content.update(pixels.tobytes())
            sizes[pixels.shape[0], pixels.shape[1]] += 1
        resizing = Resizing(size or sizes.most_common(1)[0][0], self.choices.resize or "crop")
        bands = self.channels(everything)
        return replace(files, bands=bands, resizing=resizing, content=content.hexdigest())

    def notes(self, positions: Tensor) -> Iterator[str]:
        """What was done to the bits and bands of these files."""
        headers, bits = self.headers(positions), self.choices.bit_depth or FULL_DEPTH
        if count := sum(one.deep and not one.colour for one in headers):
            rounded = ", and rounded to 8 bits for the model's own resizing"
            rounded = rounded if self.resizing.function else ""
            yield f"{count:,} 16-bit files are scaled from 0–{2**bits - 1}{rounded}."
        if count := sum(one.deep and one.colour for one in headers):
            yield f"Of {count:,} 16-bit colour files, the top 8 bits are read."
        if count := sum(one.unread_bands for one in headers):
            yield f"{count:,} files have more than three bands, and the extra bands are left out."
        if count := self.count_transparent(positions):
            done = "is left out" if self.choices.alpha == "drop" else "puts them over white"
            yield f"{count:,} files have a fourth (alpha) band, which {done}. See --alpha."

    def count_transparent(self, positions: Tensor) -> int:
        possible = torch.tensor(
            [one.has_alpha for one in self.headers(positions)], dtype=torch.bool
        )
        return sum(one.transparent for one in self.facts(positions[possible]))

    @property
    def _mode(self) -> str:
        return "L" if self.bands == 1 else "RGB"

    def _decode(self, at: int) -> np.ndarray:
        image, transparent = decode(self.paths[at], self.choices)
        pixels = np.asarray(in_bytes(image).convert("RGB"))
        low, high = int(pixels.min()) / 255, int(pixels.max()) / 255
        coloured = bool((pixels != pixels[..., :1]).any())
        self._facts[at] = Facts(image_digest(pixels), low, high, coloured, transparent)
        self._sketches[at] = sketch(pixels)
        return pixels

    def _fitted(self, image: Image.Image) -> np.ndarray:
        if image.mode not in ("F", self._mode):
            image = image.convert(self._mode)
        pixels = np.atleast_3d(np.asarray(self.resizing.scaled(image)))
        if image.mode == "F":
            return pixels.clip(0, 1).repeat(self.bands, axis=2)
        return pixels / np.float32(255) if self.deep else pixels


def _brightest(image: Image.Image) -> float:
    return float(np.asarray(image).max()) / (1 if image.mode == "F" else 255)


def check_full_depth(brightest: list[float], what: str) -> None:
    """`brightest` has each image's largest value, as a share of 16 bits."""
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
    if resizing.function is None and set(found) == {resizing.size}:
        return "not resized"
    return f"by {resizing.description} (--resize {resizing.mode})"
