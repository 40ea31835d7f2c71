"""Images and labels from arrays in any of the layouts that people save, or why not."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from gccs_plugin.storage.limits import check_classes

from ..experiment import FileFormat
from ._array_files import opened_arrays
from ._class_names import IF_A_CLASS, check_spellings, missing_label, plain_label
from ._dataset import ImagesInMemory, Split
from ._images import check_full_depth
from ._splits import TEST, TRAIN, VALIDATION, is_number

_CHANNEL_COUNTS = (1, 3)
_ROUNDING = 1e-5  # Undoing a normalisation leaves pixels a little outside [0, 1].


def read_arrays(
    path: Path, choices: FileFormat, stated: Collection[str] = ()
) -> tuple[dict[str | None, Split], tuple[str, ...]]:
    """Return the splits by their kind, and the names of all their classes.

    Validation images serve as the test set if there is no other. The `stated` names are classes
    even if they commonly mean that an image has no label.
    """
    with opened_arrays(path) as files:
        found = files.pairs
        wanted = {None: found.get(None), TRAIN: found.get(TRAIN)}
        wanted[TEST] = found.get(TEST) or found.get(VALIDATION)
        pairs = {kind: pair for kind, pair in wanted.items() if pair}
        if not pairs:
            raise ValueError("it has no labelled images.")
        found_labels = {y: _labels(y, files.read(y), stated) for _, y in pairs.values()}
        names, labels = _classes(found_labels, stated)
        arrays = {x: _channels_first(x, files.read(x)) for x, _ in pairs.values()}
        pixels = _pixels(arrays, choices.bit_depth)
        _check_counts(list(arrays), pixels, labels)
    splits = (
        Split.whole(ImagesInMemory(torch.from_numpy(images)), torch.from_numpy(classes))
        for images, classes in zip(pixels, labels, strict=True)
    )
    return dict(zip(pairs, splits, strict=True)), names


def _check_counts(
    keys: list[str], pixels: Sequence[np.ndarray], labels: Sequence[np.ndarray]
) -> None:
    for key, images, classes in zip(keys, pixels, labels, strict=True):
        if len(images) != len(classes):
            raise ValueError(f"{key} has {len(images)} images for {len(classes)} labels.")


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
            "of the second and the last axis must have length 1 or 3, so leave out any extra band."
        )
    return images if first else images.transpose(0, 3, 1, 2)


def _pixels(images: dict[str, np.ndarray], bits: int | None) -> list[np.ndarray]:
    keys, arrays = list(images), list(images.values())
    first, last = arrays[0].shape[1:], arrays[-1].shape[1:]
    if first != last:
        raise ValueError(f"{keys[0]} has {first} images and {keys[-1]} {last}.")
    whites = [_white(key, array, bits) for key, array in images.items()]
    if whites[0] != whites[-1]:
        raise ValueError(f"{keys[0]} runs from 0 to {whites[0]}, but {keys[-1]} to {whites[-1]}.")
    return [_scaled(array, whites[0]) for array in arrays]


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
    """Scale to [0, 1], or to bytes where they once were, so that every format reads the same."""
    if images.dtype == np.uint8 and white == 255:
        return np.ascontiguousarray(images)
    rounding = np.finfo(np.float16 if images.dtype == np.float16 else np.float32).eps
    levels = images.astype(np.float32, order="C")
    levels *= 255 / white
    if all(np.abs(image - image.round()).max() <= 255 * float(rounding) for image in levels):
        return levels.round(out=levels).astype(np.uint8)
    return (levels / 255).clip(0, 1)


def _labels(key: str, labels: np.ndarray, stated: Collection[str]) -> np.ndarray:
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
        if not all(map(is_number, names)):
            return _names(key, names, stated)
        labels = np.array(names).astype(np.int64)
    if not (np.isfinite(labels) & (labels % 1 == 0)).all():
        raise ValueError(f"{key} has labels that are missing or not whole numbers.")
    numbers = [str(int(label)) for label in np.unique(labels)]
    if (name := missing_label(numbers, stated)) is not None:
        raise ValueError(f"{key} has the label {name}. Remove unlabelled images. {IF_A_CLASS}")
    return labels.astype(np.int64)


def _names(key: str, names: list[str], stated: Collection[str]) -> np.ndarray:
    if (name := missing_label(dict.fromkeys(names), stated)) is not None:
        raise ValueError(
            f"{key} has {name!r} at position {names.index(name)}, which commonly means that there "
            f"is no label. Remove unlabelled images. {IF_A_CLASS}"
        )
    return np.array(names)


def _classes(
    labels: dict[str, np.ndarray], stated: Collection[str]
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    if len({part.dtype.kind for part in labels.values()}) > 1:
        raise ValueError(f"of {' and '.join(labels)}, one holds names and the other numbers.")
    classes = np.unique(np.concatenate(list(labels.values())))
    check_classes(len(classes), "it")
    check_spellings(map(str, classes), "it", stated)
    return tuple(map(str, classes)), [np.searchsorted(classes, part) for part in labels.values()]
