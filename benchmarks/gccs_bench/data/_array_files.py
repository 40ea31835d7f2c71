"""Finding the images and labels among a user's NumPy arrays, without trusting their headers."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from gccs_plugin.storage.limits import check_image_shape

from ._files import OTHER_FORMATS
from ._splits import names_a_split, split_kind, words_of

MAX_ARRAY_BYTES = 4 * 2**30
_IMAGE_WORDS = {"x", "images", "image", "imgs", "data"}
_LABEL_WORDS = {"y", "labels", "label", "targets", "target"}
_EXAMPLES = "x_train, y_train, x_test and y_test, or test_images and test_labels, or x and y"

Pair = tuple[str, str]  # The names of some images and of their labels.


@dataclass(frozen=True)
class StoredArray:
    open: Callable[[], IO[Any]]
    size: int


@dataclass
class ArrayFiles:
    arrays: dict[str, StoredArray]
    pairs: dict[str | None, Pair]  # By the kind of split, or None.
    _unpacked: int = 0

    def read(self, key: str) -> np.ndarray:
        self._check_header(key)
        try:
            with self.arrays[key].open() as file:
                array = npy.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(
                f"{key} is damaged or holds Python objects, which are never unpickled ({error}). "
                "Save images as one numeric array, and text labels with .astype(str). "
                f"{OTHER_FORMATS}"
            ) from error
        if array.size == 0:
            raise ValueError(f"{key} is empty.")
        return array

    def _check_header(self, key: str) -> None:
        """Refuse a header that claims too much, since NumPy allocates that before it reads."""
        with self.arrays[key].open() as file:
            first_version = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        size = math.prod(shape) * max(1, dtype.itemsize)
        self._unpacked += size
        if self._unpacked > MAX_ARRAY_BYTES:
            raise ValueError(
                f"it unpacks to {self._unpacked / 2**30:,.1f} GiB or more; the limit is "
                f"{MAX_ARRAY_BYTES // 2**30}. Use an image folder, which streams from disk."
            )
        if size > self.arrays[key].size and not dtype.hasobject:
            raise ValueError(f"{key} is truncated: its header claims the shape {shape}.")
        if len(shape) > 2 and size:
            check_image_shape(shape[1:], key)


def holds_arrays(folder: Path) -> bool:
    """Return whether it has .npy files of images and labels, and no images of its own."""
    roles = {_role(path.stem) for path in folder.glob("*.npy")}
    has_folders = any(
        entry.is_dir() and not entry.name.startswith(".") for entry in folder.iterdir()
    )
    return "labels" in roles and len(roles) > 1 and not has_folders


@contextmanager
def opened_arrays(path: Path) -> Iterator[ArrayFiles]:
    """Open an .npz file, a folder of .npy files, or an .npy of images with its labels beside it."""
    try:
        with ExitStack() as stack:
            if path.is_dir() or path.suffix.lower() == ".npy":
                files = (path if path.is_dir() else path.parent).glob("*.[nN][pP][yY]")
                arrays = {
                    file.stem: StoredArray(partial(file.open, "rb"), file.stat().st_size)
                    for file in sorted(files)
                }
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                arrays = {
                    entry.filename.removesuffix(".npy"): StoredArray(
                        partial(archive.open, entry), entry.file_size
                    )
                    for entry in archive.infolist()
                }
            names = list(arrays)
            if path.suffix.lower() == ".npy" and path.is_file():
                yield ArrayFiles(arrays, {None: (path.stem, _labels_for(path.stem, names))})
            else:
                yield ArrayFiles(arrays, _pairs(names))
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"Cannot use {path}: it is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error


def _role(name: str) -> str | None:
    words = set(words_of(name))
    return "labels" if words & _LABEL_WORDS else "images" if words & _IMAGE_WORDS else None


def _pairs(names: list[str]) -> dict[str | None, Pair]:
    images: dict[str | None, list[str]] = {}
    for name in filter(lambda name: _role(name) == "images", names):
        images.setdefault(split_kind(name), []).append(name)
    if not images:
        raise ValueError(
            f"it has {', '.join(names[:12])}. Name the arrays {_EXAMPLES}. {OTHER_FORMATS}"
        )
    marks = [name for name in names if _role(name) is None and names_a_split(name)]
    if marks and list(images) == [None]:
        raise ValueError(
            f"{marks[0]} seems to mark the splits. Save them as x_train, y_train, x_test and "
            "y_test, or leave that array out."
        )
    if len(images) > 1:
        images.pop(None, None)  # Whatever they are, they belong to no split.
    labelled = {split_kind(name) for name in names if _role(name) == "labels"}
    if len(labelled & images.keys()) > 1:  # A further split may be without labels.
        images = {kind: found for kind, found in images.items() if kind in labelled}
    chosen = {kind: _plainest(found) for kind, found in images.items()}
    return {kind: (name, _labels_for(name, names)) for kind, name in chosen.items()}


def _plainest(names: list[str]) -> str:
    """Choose the plainest of these names, such as `x_test` over `x_test_adv`."""
    first, *others = sorted(names, key=lambda name: len(words_of(name)))
    if others and len(words_of(first)) == len(words_of(others[0])):
        raise ValueError(f"it has both {first} and {others[0]}. Keep only the one that you mean.")
    return first


def _labels_for(images: str, names: list[str]) -> str:
    if _role(images) == "labels":
        raise ValueError("it holds labels. Name the file of images beside it.")
    labels = [name for name in names if _role(name) == "labels"]
    own = set(words_of(images)) - _IMAGE_WORDS
    found = [name for name in labels if set(words_of(name)) - _LABEL_WORDS == own]
    found = found or [name for name in labels if split_kind(name) == split_kind(images)]
    if not found and sum(_role(name) != "labels" for name in names) == 1:
        found = [name for name in labels if split_kind(name) is None]
    if not found:
        wanted = f"y{images[1:]}" if images[:2].lower() in ("x", "x_") else "labels"
        raise ValueError(f"it lacks {wanted} for {images}; there are {', '.join(names[:12])}.")
    return _plainest(found)
