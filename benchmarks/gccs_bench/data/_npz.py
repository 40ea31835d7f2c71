"""Reading an .npz file in any of the layouts that people save, or saying why not."""

import math
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy

from gccs_plugin.storage.limits import check_classes, check_image_shape

from ._dataset import Dataset, ImagesInMemory, Split
from ._flaws import flaws

MAX_NPZ_BYTES = 4 * 2**30
_TRAIN, _TEST = ("x_train", "y_train"), ("x_test", "y_test")
_LONE_TEST_SETS = (_TEST, ("x_val", "y_val"), ("x", "y"), ("X", "y"), ("images", "labels"))
_CHANNEL_COUNTS = (1, 3)
_ROUNDING = 1e-5  # Undoing a normalisation leaves pixels a little outside [0, 1].


def read_npz(path: Path) -> Dataset:
    (train, test), names = _read_splits(path, lambda keys: [_TRAIN, _TEST])
    if unseen := sorted(set(test.labels.tolist()) - set(train.labels.tolist())):
        raise ValueError(
            f"Cannot use {path}: y_test has the label {names[unseen[0]]!r}, which y_train lacks."
        )
    return Dataset(path.name, train, test, names, tuple(flaws(test, train)))


def read_test_arrays(path: Path) -> tuple[Split | None, Split, tuple[str, ...]]:
    """The training images if there are any, the test images, and the classes of both."""

    def wanted(keys: set[str]) -> list[tuple[str, str]]:
        test = next((pair for pair in _LONE_TEST_SETS if pair[0] in keys), _TEST)
        return [_TRAIN, test] if keys >= set(_TRAIN) else [test]

    (*train, test), names = _read_splits(path, wanted)
    return train[0] if train else None, test, names


def _read_splits(
    path: Path, wanted: Callable[[set[str]], list[tuple[str, str]]]
) -> tuple[list[Split], tuple[str, ...]]:
    try:
        with zipfile.ZipFile(path) as archive:
            present = [name.removesuffix(".npy") for name in archive.namelist()]
            pairs = wanted(set(present))
            keys = [key for pair in pairs for key in pair]
            if missing := [key for key in keys if key not in present]:
                raise ValueError(
                    f"it lacks {', '.join(missing)}; it has {', '.join(present[:12])}."
                )
            _check_headers(archive, keys)
        with np.load(path, allow_pickle=False) as file:
            names, labels = _classes({y: _labels(y, _read_array(file, y)) for _, y in pairs})
            pixels = _pixels({x: _channels_first(x, _read_array(file, x)) for x, _ in pairs})
        for (key, _), images, classes in zip(pairs, pixels, labels, strict=True):
            if len(images) != len(classes):
                raise ValueError(f"{key} has {len(images)} images for {len(classes)} labels.")
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(
            f"Cannot use {path}: it is truncated or is not an .npz file ({error})."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error
    splits = [
        Split.whole(ImagesInMemory(torch.from_numpy(images)), torch.from_numpy(classes))
        for images, classes in zip(pixels, labels, strict=True)
    ]
    return splits, names


def _check_headers(archive: zipfile.ZipFile, keys: list[str]) -> None:
    """NumPy allocates whatever a header claims, before it reads a byte of the array."""
    total = 0
    for key in keys:
        with archive.open(f"{key}.npy") as entry:
            first_version = npy.read_magic(entry) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            shape, _, dtype = read_header(entry)
        size = math.prod(shape) * max(1, dtype.itemsize)
        total += size
        if total > MAX_NPZ_BYTES:
            raise ValueError(
                f"it unpacks to {total / 2**30:,.1f} GiB or more; the limit is "
                f"{MAX_NPZ_BYTES // 2**30}. Use an image folder, which streams from disk."
            )
        if size > archive.getinfo(f"{key}.npy").file_size and not dtype.hasobject:
            raise ValueError(f"{key} is truncated: its header claims the shape {shape}.")
        if len(shape) > 2 and size:
            check_image_shape(shape[1:], key)


def _read_array(file: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        array = file[key]
    except ValueError as error:
        raise ValueError(
            f"{key} is damaged or holds Python objects, which are never unpickled ({error}). Save "
            "images as one numeric array, and text labels with .astype(str)."
        ) from error
    if array.size == 0:
        raise ValueError(f"{key} is empty.")
    return array


def _channels_first(key: str, images: np.ndarray) -> np.ndarray:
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
            "of the second and the last axis must have length 1 or 3."
        )
    return images if first else images.transpose(0, 3, 1, 2)


def _pixels(images: dict[str, np.ndarray]) -> list[np.ndarray]:
    keys, arrays = list(images), list(images.values())
    first, last = arrays[0].shape[1:], arrays[-1].shape[1:]
    if first != last:
        raise ValueError(f"{keys[0]} has {first} images and {keys[-1]} {last}.")
    whites = [_white(key, array) for key, array in images.items()]
    if whites[0] != whites[-1]:
        raise ValueError(f"{keys[0]} runs from 0 to {whites[0]}, but {keys[-1]} to {whites[-1]}.")
    return [_scaled(array, whites[0]) for array in arrays]


def _white(key: str, images: np.ndarray) -> int:
    """The value that stands for full intensity."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{key} has NaN or infinite pixels.")
    if low >= -_ROUNDING:
        if high <= 1 + _ROUNDING:
            return 1
        # A wider type that uses under a quarter of a range is probably on some other scale.
        if images.dtype == np.uint8 or 255 / 4 < high <= 255:
            return 255
        if images.dtype == np.uint16 and high > 65535 / 4:
            return 65535
    raise ValueError(
        f"the pixels of {key} run from {low:g} to {high:g}, which is not clearly 0–1 or 0–255. "
        "They may use a small part of their range, as 12 bits stored in 16 do. Scale them to 0–1, "
        "without normalising."
    )


def _scaled(images: np.ndarray, white: int) -> np.ndarray:
    """As bytes where they once were bytes, so that every way to save them reads the same."""
    if images.dtype == np.uint8 and white == 255:
        return np.ascontiguousarray(images)
    rounding = np.finfo(np.float16 if images.dtype == np.float16 else np.float32).eps
    levels = images.astype(np.float32, order="C")
    levels *= 255 / white
    if all(np.abs(image - image.round()).max() <= 255 * float(rounding) for image in levels):
        return levels.round(out=levels).astype(np.uint8)
    return (levels / 255).clip(0, 1)


def _labels(key: str, labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and 1 in labels.shape:
        labels = labels.ravel()
    elif labels.ndim == 2:
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise ValueError(f"{key} is a matrix, but its rows are not one-hot.")
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"{key} has shape {labels.shape}; it needs one label for each image.")
    if labels.dtype.kind in "SU":
        text = np.char.strip(np.char.decode(labels) if labels.dtype.kind == "S" else labels)
        if (text == "").any():
            raise ValueError(f"{key} has a blank label, at position {(text == '').argmax()}.")
        return text.astype(np.int64) if np.char.isdecimal(text).all() else text
    if not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise ValueError(f"{key} has labels that are missing or not whole numbers.")
    if labels.min() < 0 and set(labels.tolist()) != {-1, 1}:
        raise ValueError(f"{key} has the label {labels.min():g}. Remove unlabelled images.")
    return labels.astype(np.int64)


def _classes(labels: dict[str, np.ndarray]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    if len({part.dtype.kind for part in labels.values()}) > 1:
        raise ValueError(f"of {' and '.join(labels)}, one holds names and the other numbers.")
    classes = np.unique(np.concatenate(list(labels.values())))
    check_classes(len(classes), "it")
    return tuple(map(str, classes)), [np.searchsorted(classes, part) for part in labels.values()]
