"""Reading an .npz file in any of the layouts that people save, or saying why not."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import torch

from ._dataset import Dataset, ImagesInMemory, Split

MAX_NPZ_BYTES = 4 * 2**30
_KEYS = ("x_train", "y_train", "x_test", "y_test")
_CHANNEL_COUNTS = (1, 3)


def read_npz(path: Path) -> Dataset:
    try:
        arrays = _read_arrays(path)
        pixels = _pixels({key: _channels_first(key, arrays[key]) for key in _KEYS[::2]})
        class_names, labels = _classes({key: _labels(key, arrays[key]) for key in _KEYS[1::2]})
        for key, images, classes in zip(_KEYS[::2], pixels, labels, strict=True):
            if len(images) != len(classes):
                raise ValueError(f"{key} has {len(images)} images for {len(classes)} labels.")
    except ValueError as error:
        raise ValueError(f"Cannot use {path}: {error}") from error
    train, test = (
        Split.whole(ImagesInMemory(torch.from_numpy(images)), torch.from_numpy(classes))
        for images, classes in zip(pixels, labels, strict=True)
    )
    return Dataset(path.name, train, test, class_names)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size > MAX_NPZ_BYTES:
            raise ValueError(
                f"it unpacks to {size / 2**30:.1f} GiB; the limit is {MAX_NPZ_BYTES // 2**30}. "
                "Use an image folder, which streams from disk."
            )
        with np.load(path, allow_pickle=False) as file:
            if missing := [key for key in _KEYS if key not in file]:
                raise ValueError(f"it lacks {', '.join(missing)}; it has {', '.join(file.files)}.")
            return {key: _read_array(file, key) for key in _KEYS}
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is truncated or is not an .npz file ({error}).") from error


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
    train, test = images.values()
    if train.shape[1:] != test.shape[1:]:
        raise ValueError(f"x_train has {train.shape[1:]} images and x_test {test.shape[1:]}.")
    whites = [_white(key, array) for key, array in images.items()]
    if whites[0] != whites[1]:
        raise ValueError(f"x_train runs from 0 to {whites[0]}, but x_test to {whites[1]}.")
    return [_scaled(array, whites[0]) for array in (train, test)]


def _white(key: str, images: np.ndarray) -> int:
    """The value that stands for full intensity."""
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{key} has NaN or infinite pixels.")
    if low >= 0:
        if high <= 1:
            return 1
        # A wider type that uses under a quarter of a range is probably on some other scale.
        if images.dtype == np.uint8 or 255 / 4 < high <= 255:
            return 255
        if images.dtype == np.uint16 and high > 65535 / 4:
            return 65535
    raise ValueError(
        f"the pixels of {key} run from {low:g} to {high:g}, which is not clearly 0–1 or 0–255. "
        "Scale them to 0–1, without normalising."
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
    train, test = labels.values()
    classes = np.unique(train)
    if unseen := sorted(set(test.tolist()) - set(classes.tolist())):
        raise ValueError(f"y_test has the label {unseen[0]!r}, which y_train lacks.")
    return tuple(map(str, classes)), [np.searchsorted(classes, part) for part in (train, test)]
