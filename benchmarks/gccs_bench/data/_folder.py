"""Image folders, one subfolder for each class, streamed from disk."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..progress import track
from ._dataset import Dataset, Split

MAX_IMAGES = 2_000_000
MAX_SIDE = 512
_TEST_SHARE = 0.2
_TRAIN_NAMES = {"train", "training"}
_TEST_NAMES = {"test", "testing"}
_VALIDATION_NAMES = {"val", "valid", "validation"}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_SIDECAR_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml"}

Listing = dict[str, list[Path]]


class ImageFiles:
    def __init__(self, paths: list[Path], shape: tuple[int, int, int], digest: str) -> None:
        self.paths, self.shape, self._digest = paths, shape, digest

    def read(self, positions: Tensor) -> Tensor:
        return torch.stack([self._fitted(self.paths[at]) for at in positions.tolist()])

    def digest(self) -> str:
        return self._digest

    def _fitted(self, path: Path) -> Tensor:
        channels, height, width = self.shape
        with _opened(path) as image:
            plain = _plain(image).convert("L" if channels == 1 else "RGB")
        if plain.size != (width, height):
            plain = ImageOps.fit(plain, (width, height), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(plain)).view(height, width, -1).permute(2, 0, 1) / 255


def read_folder(root: Path, image_size: tuple[int, int] | None) -> Dataset:
    if image_size and max(image_size) > MAX_SIDE:
        raise ValueError(f"--image-size can be at most {MAX_SIDE}; got {max(image_size)}.")
    listings = [_list_classes(folder) for folder in _split_folders(root)]
    names = sorted(listings[0])
    if unseen := sorted(listings[-1].keys() - listings[0].keys()):
        raise ValueError(f"The test images in {root} have a class {unseen[0]!r} that train lacks.")

    paths = [path for listing in listings for files in listing.values() for path in files]
    indices = {name: index for index, name in enumerate(names)}
    labels = [indices[name] for listing in listings for name in listing for _ in listing[name]]
    everything = Split.whole(_inspect(root, paths, image_size), torch.tensor(labels))
    if len(listings) == 1:
        train, test = everything.hold_out(_TEST_SHARE)
    else:
        boundary = sum(map(len, listings[0].values()))
        train, test = everything[:boundary], everything[boundary:]
    return Dataset(root.resolve().name, train, test, tuple(names))


def _split_folders(root: Path) -> list[Path]:
    folders = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    train = folders.keys() & _TRAIN_NAMES
    test = folders.keys() & _TEST_NAMES or folders.keys() & _VALIDATION_NAMES
    only_splits = folders.keys() <= _TRAIN_NAMES | _TEST_NAMES | _VALIDATION_NAMES
    if len(train) == 1 and len(test) <= 1 and only_splits:
        return [folders[name] for name in (*train, *test)]
    # A lone "train" among other names is a class, like "car" and "bus", unless it has classes.
    if (test and (train or only_splits)) or any(_has_subfolders(folders[name]) for name in train):
        raise ValueError(
            f"Cannot tell splits from classes among {', '.join(sorted(folders))} in {root}. Give "
            "it either class folders, or only train and test, each with class folders."
        )
    if len(folders) == 1 and _has_subfolders(only := next(iter(folders.values()))):
        raise ValueError(f"{root} has one subfolder, so one class. Did you mean {only}?")
    return [root]


def _entries(folder: Path) -> list[Path]:
    return sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith(".")
        and entry.name.lower() not in _SYSTEM_NAMES
        and (entry.suffix.lower() not in _SIDECAR_SUFFIXES or entry.is_dir())
    )


def _has_subfolders(folder: Path) -> bool:
    return any(entry.is_dir() for entry in _entries(folder))


def _files(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        yield from _files(entry) if entry.is_dir() else [entry]


def _list_classes(folder: Path) -> Listing:
    listing: Listing = {}
    total = 0
    for entry in _entries(folder):
        if not entry.is_dir():
            if entry.suffix.lower() in Image.registered_extensions():
                raise ValueError(f"{entry} is in no class folder, so it has no label.")
            continue
        files = list(_files(entry))
        if not files:
            raise ValueError(f"The class folder {entry} has no images.")
        # macOS spells accents differently from other systems.
        listing.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
        if (total := total + len(files)) > MAX_IMAGES:
            raise ValueError(f"{folder} has more than the limit of {MAX_IMAGES:,} images.")
    if not listing:
        raise ValueError(f"{folder} has no class folders. It needs one subfolder for each class.")
    return listing


def _inspect(root: Path, paths: list[Path], image_size: tuple[int, int] | None) -> ImageFiles:
    """Decode each image once, so that a broken one is named before any training."""
    sizes: Counter[tuple[int, int]] = Counter()
    digest, coloured = hashlib.sha256(), False
    for path in track(paths, f"Checking {root.name}"):
        with _opened(path) as image:
            pixels = np.asarray(_plain(image).convert("RGB"))
        sizes[pixels.shape[0], pixels.shape[1]] += 1
        coloured = coloured or bool((pixels != pixels[..., :1]).any())
        digest.update(pixels.tobytes())
        if image_size is None and max(pixels.shape[:2]) > MAX_SIDE:
            raise ValueError(
                f"{path} is larger than the limit of {MAX_SIDE} pixels a side. Pass --image-size."
            )
    height, width = image_size or sizes.most_common(1)[0][0]
    return ImageFiles(paths, (3 if coloured else 1, height, width), digest.hexdigest())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Pillow hands EPS to Ghostscript, which would run the file as a program.
        Image.init()
        with Image.open(path, formats=[name for name in Image.ID if name != "EPS"]) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}") from error


def _plain(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a channel and opaque."""
    if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # Phones add a preview.
        raise ValueError("it has several frames. Save the one that you mean.")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255.
        return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no fixed range. Save it with 8 or 16 bits.")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
