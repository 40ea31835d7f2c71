"""Reading images and labels from NumPy arrays, in the layouts that people use."""

import math
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from gccs_plugin._support.files import check_classes, check_image_shape

from .dataset import ImagesInMemory, Split, StoredSplits
from .image_files import check_full_depth
from .listing import OTHER_FORMATS, subfolders
from .names import IF_A_CLASS, check_spellings, is_number, missing_label, plain_label
from .split_names import names_a_split, split_kind, used_splits, words_of

MAX_ARRAY_BYTES = 4 * 2**30
_IMAGE_WORDS = {"x", "images", "image", "imgs", "data"}
_LABEL_WORDS = {"y", "labels", "label", "targets", "target"}
_EXAMPLES = "x_train, y_train, x_test and y_test, or test_images and test_labels, or x and y"
_CHANNEL_COUNTS = (1, 3)
_ROUNDING = 1e-5  # Undoing a normalisation leaves pixels a little outside [0, 1].

_Pair = tuple[str, str]  # The names of some images and of their labels.
_NpyFile = tuple[Callable[[], IO[Any]], int]  # A function that opens it, and its size in bytes.


def read_arrays(path: Path, bit_depth: int | None, stated: Collection[str]) -> StoredSplits:
    """Read an .npz file, a folder of .npy files, or an .npy of images with its labels beside it.

    The `stated` names are classes even if they commonly mean that an image has no label.
    """
    with _npy_files(path) as files:
        if not (pairs := used_splits(_pairs(path, list(files)))):
            raise ValueError("it has no labelled images.")
        arrays = _read({key: files[key] for pair in pairs.values() for key in pair})
        labels = {y: _labels(y, arrays[y], stated) for _, y in pairs.values()}
        names = _class_names(labels, stated)
        pixels = _pixels({x: channels_first(x, arrays[x]) for x, _ in pairs.values()}, bit_depth)
        splits = {}
        for kind, (x, y) in pairs.items():
            if len(pixels[x]) != len(labels[y]):
                raise ValueError(f"{x} has {len(pixels[x])} images for {len(labels[y])} labels.")
            indices = torch.from_numpy(np.searchsorted(names, labels[y]))
            splits[kind] = Split.whole(ImagesInMemory(torch.from_numpy(pixels[x])), indices)
    return StoredSplits(splits, tuple(map(str, names)))


def holds_arrays(folder: Path) -> bool:
    """Return whether a folder has .npy files of images and labels, and no subfolders."""
    roles = {_role(path.stem) for path in folder.glob("*.npy")}
    return "labels" in roles and len(roles) > 1 and not subfolders(folder)


@contextmanager
def _npy_files(path: Path) -> Iterator[dict[str, _NpyFile]]:
    """Yield the .npy files in or beside `path` by name, and name `path` in the block's errors."""
    try:
        if path.is_dir() or path.suffix.lower() == ".npy":
            files = sorted((path if path.is_dir() else path.parent).glob("*.[nN][pP][yY]"))
            yield {file.stem: (partial(file.open, "rb"), file.stat().st_size) for file in files}
        else:
            with zipfile.ZipFile(path) as npz:
                yield {
                    entry.filename.removesuffix(".npy"): (partial(npz.open, entry), entry.file_size)
                    for entry in npz.infolist()
                }
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"Cannot use {path}: it is truncated or damaged ({error}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error


def _read(files: dict[str, _NpyFile]) -> dict[str, np.ndarray]:
    """Read these arrays without unpickling.

    A header that claims too much is refused, since NumPy allocates that before it reads.
    """
    arrays, unpacked = {}, 0
    for key, (open_file, file_size) in files.items():
        with open_file() as file:
            first_version = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        size = math.prod(shape) * max(1, dtype.itemsize)
        unpacked += size
        if unpacked > MAX_ARRAY_BYTES:
            raise ValueError(
                f"it unpacks to {unpacked / 2**30:,.1f} GiB or more; the limit is "
                f"{MAX_ARRAY_BYTES // 2**30}. Use an image folder, which streams from disk."
            )
        if not size:
            raise ValueError(f"{key} is empty.")
        if size > file_size and not dtype.hasobject:
            raise ValueError(f"{key} is truncated: its header claims the shape {shape}.")
        if len(shape) > 2:
            check_image_shape(shape[1:], key)
        try:
            with open_file() as file:
                arrays[key] = npy.read_array(file, allow_pickle=False)
        except ValueError as error:
            raise ValueError(
                f"{key} is damaged or holds Python objects, which are never unpickled ({error}). "
                "Save images as one numeric array, and text labels with .astype(str). "
                f"{OTHER_FORMATS}"
            ) from error
    return arrays


def _role(name: str) -> str | None:
    """Return "images" or "labels" if an array's name says which it holds, and otherwise None."""
    words = set(words_of(name))
    return "labels" if words & _LABEL_WORDS else "images" if words & _IMAGE_WORDS else None


def _pairs(path: Path, names: list[str]) -> dict[str | None, _Pair]:
    """Return the names of the array of images and the array of labels for each split."""
    if path.suffix.lower() == ".npy" and path.is_file():  # The user has named the images.
        return {None: (path.stem, _labels_for(path.stem, names))}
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
    """Return the name of the array of labels that belongs to the array named `images`."""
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


def channels_first(key: str, images: np.ndarray) -> np.ndarray:
    """Return the images as N×C×H×W. `key` names them in errors."""
    if images.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold numbers; it holds {images.dtype}.")
    if images.ndim == 3:
        return images[:, None]
    if images.ndim != 4:
        raise ValueError(f"{key} has shape {images.shape}; reshape it to N×H×W or N×H×W×C.")
    first, last = images.shape[1] in _CHANNEL_COUNTS, images.shape[3] in _CHANNEL_COUNTS
    if first == last:
        raise ValueError(
            f"cannot tell where the channels are in {key}, of shape {images.shape}. Exactly one "
            "of the second and the last axis must have length 1 or 3, so leave out any extra band."
        )
    return images if first else images.transpose(0, 3, 1, 2)


def _pixels(images: dict[str, np.ndarray], bits: int | None) -> dict[str, np.ndarray]:
    """Scale all the arrays of images, which must share one shape and one range."""
    keys, arrays = list(images), list(images.values())
    first, last = arrays[0].shape[1:], arrays[-1].shape[1:]
    if first != last:
        raise ValueError(f"{keys[0]} has {first} images and {keys[-1]} {last}.")
    whites = [_white(key, array, bits) for key, array in images.items()]
    if whites[0] != whites[-1]:
        raise ValueError(f"{keys[0]} runs from 0 to {whites[0]}, but {keys[-1]} to {whites[-1]}.")
    return {key: _scaled(array, whites[0]) for key, array in images.items()}


def _white(key: str, images: np.ndarray, bits: int | None) -> int:
    """Return the value that stands for full intensity."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{key} has NaN or infinite pixels.")
    if bits is not None and images.dtype != np.uint8 and high > 1 + _ROUNDING:
        if low < 0 or high >= 2**bits:
            raise ValueError(f"{key} runs from {low:g} to {high:g}, outside --bit-depth {bits}.")
        return 2**bits - 1
    if low >= -_ROUNDING:
        if high <= 1 + _ROUNDING:
            return 1
        # A wider type that uses under a quarter of a range is probably on some other scale.
        if images.dtype == np.uint8 or 255 / 4 < high <= 255:
            return 255
        if (images.dtype.kind, images.itemsize) == ("u", 2):
            brightest = images.max(axis=(1, 2, 3)) / 65535
            check_full_depth(brightest.tolist(), f"images in {key}")
            return 65535
    raise ValueError(
        f"the pixels of {key} run from {low:g} to {high:g}, which is not clearly 0–1 or 0–255. "
        "Pass --bit-depth, or scale them to 0–1 without normalising."
    )


def _scaled(images: np.ndarray, white: int) -> np.ndarray:
    """Return bytes if the pixels lie on 8-bit levels, and otherwise floats in [0, 1].

    The same images then read the same in every file format.
    """
    if images.dtype == np.uint8 and white == 255:
        return np.ascontiguousarray(images)
    rounding = np.finfo(np.float16 if images.dtype == np.float16 else np.float32).eps
    levels = images.astype(np.float32, order="C")
    levels *= 255 / white
    if all(np.abs(image - image.round()).max() <= 255 * float(rounding) for image in levels):
        return levels.round(out=levels).astype(np.uint8)
    return (levels / 255).clip(0, 1)


def _labels(key: str, labels: np.ndarray, stated: Collection[str]) -> np.ndarray:
    """Return one integer or name for each image, from a vector or a one-hot matrix."""
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    elif labels.ndim == 2:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise ValueError(f"{key} is a matrix, but its rows are not one-hot.")
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{key} has shape {labels.shape}; it needs one label for each image.")
    if labels.dtype.kind in "SU":
        text = np.char.decode(labels) if labels.dtype.kind == "S" else labels
        names = [plain_label(name.strip()) for name in text.tolist()]
        labels = np.array(names).astype(np.int64 if all(map(is_number, names)) else str)
    elif (np.isfinite(labels) & (labels % 1 == 0)).all():
        labels = labels.astype(np.int64)
    else:
        raise ValueError(f"{key} has labels that are missing or not whole numbers.")
    if (name := missing_label(list(map(str, np.unique(labels))), stated)) is not None:
        raise ValueError(
            f"{key} has the label {name!r} at position {(labels.astype(str) == name).argmax()}, "
            f"which commonly means that there is no label. Remove unlabelled images. {IF_A_CLASS}"
        )
    return labels


def _class_names(labels: dict[str, np.ndarray], stated: Collection[str]) -> np.ndarray:
    """Return the sorted names or numbers of the classes in all these arrays of labels."""
    if len({part.dtype.kind for part in labels.values()}) > 1:
        raise ValueError(f"of {' and '.join(labels)}, one holds names and the other numbers.")
    classes = np.unique(np.concatenate(list(labels.values())))
    check_classes(len(classes), "it")
    check_spellings(map(str, classes), "it", stated)
    return classes
