"""Checking an audit's images, labels and targets, and cutting them into chunks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gccs_adapters.checks import checked_images, checked_labels, label_tensor
from gccs_plugin._support.checks import describe
from gccs_plugin._support.preprocessing import Statistics

from .attacks.model import ModelUnderAttack

# A chunk has at most these bytes and images. Larger chunks take more memory, but let the attacks
# allocate their iterations across more images.
CHUNK_BYTES, CHUNK_IMAGES = 128 * 2**20, 1000
_LEAST_SHARED = 8  # A process that would get fewer images than this gets none.
_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "x")
_LABEL_KEYS = ("labels", "label", "target", "y")


def chunk_size(images: int, values: int, processes: int = 1) -> int:
    """Return a chunk size that gives each process an equal share. An image has `values` values."""
    needed = math.ceil(images / _largest_chunk(values))
    shared = processes * math.ceil(needed / processes)
    return math.ceil(images / max(needed, min(shared, images // _LEAST_SHARED)))


def _largest_chunk(values: int) -> int:
    return min(max(1, CHUNK_BYTES // (4 * values)), CHUNK_IMAGES)


class Chunks:
    """Reads the images once, and yields them in chunks with their labels. A tensor is one chunk."""

    def __init__(
        self, x: Any, y: Any, undone: Statistics | None = None, count: int | None = None
    ) -> None:
        """Take images with their labels, or an iterable of batches.

        `undone` is the normalisation that the images already have, and `count` is their number.
        """
        self.undone, self.looks_raw, self.count = undone, True, count
        self.pair, self.batches = None, x
        if isinstance(x, Tensor | np.ndarray):
            self.pair = x, y
        elif y is not None:
            raise ValueError(
                f"With y, x must be one N×C×H×W tensor; got {describe(x)}. Batches hold their "
                "own labels."
            )
        elif isinstance(x, tuple | list) and x and isinstance(x[0], Tensor | np.ndarray):
            self.pair = _unpacked(x)
        elif not isinstance(x, Iterable) or isinstance(x, str | Mapping):
            raise ValueError(
                "Pass images and labels, or an iterable of (images, labels) batches such as a "
                f"DataLoader; got {describe(x)}."
            )

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self.of_size(None)

    def of_size(self, size: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of `size` images, or by default the largest that are allowed."""
        if self.pair is not None:
            yield self._checked(*self.pair)
            return
        chunk = shape = None
        filled, labels = 0, []
        for batch in self.batches:
            x, y = _unpacked(batch)
            if not len(x):
                continue
            x, y = self._checked(x, y)
            if (shape := shape or x.shape[1:]) != x.shape[1:]:
                raise ValueError(
                    f"All images must have one shape; got {tuple(shape)} and {tuple(x.shape[1:])}."
                )
            while len(x):
                if chunk is None:  # Its pages cost nothing until they are written to.
                    chunk = torch.empty(size or _largest_chunk(x[0].numel()), *shape)
                count = min(len(x), len(chunk) - filled)
                chunk[filled : filled + count] = x[:count]  # A loader may reuse its buffer.
                labels.append(y[:count].cpu())
                x, y, filled = x[count:], y[count:], filled + count
                if filled == len(chunk):
                    yield chunk, torch.cat(labels)
                    filled, labels = 0, []
        if chunk is None:
            raise ValueError("There are no images. A generator can be read only once.")
        if filled:
            yield chunk[:filled], torch.cat(labels)

    def _checked(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        given = torch.as_tensor(x) if isinstance(x, np.ndarray) else x
        images = checked_images(given, self.undone)
        if self.undone is not None and self.looks_raw:
            self.looks_raw = bool(0 <= given.min() <= given.max() <= 1)
        return images, label_tensor(y, len(images))

    @property
    def seem_unnormalised(self) -> bool:
        """Tell whether images that were said to be normalised all lay in [0, 1]."""
        shifted = self.undone is not None and bool(torch.as_tensor(self.undone[0]).any())
        return shifted and bool(self.looks_raw)


def _unpacked(batch: Any) -> tuple[Any, Any]:
    found = describe(batch)
    if isinstance(batch, Mapping):
        found = f"a dict with the keys {list(batch)}"
        keys = [[key for key in usual if key in batch] for usual in (_IMAGE_KEYS, _LABEL_KEYS)]
        batch = [batch[present[0]] for present in keys if present]
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise ValueError(f"Each batch must hold images and labels; got {found}.")
    if getattr(batch[0], "ndim", None) != 4:
        raise ValueError(
            f"A batch's images must be one N×C×H×W tensor; got {describe(batch[0])}. Put a "
            "Dataset in a DataLoader."
        )
    return batch[0], batch[1]


def target_tensor(given: Any) -> Tensor:
    """Return a copy of the user's targets, which are one class or one for each image."""
    try:
        return torch.as_tensor(given).detach().cpu().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"targets must be one class index, or one for each image; got {describe(given)}."
        ) from error


def targets_of(chunk: ModelUnderAttack, targets: Tensor, start: int) -> Tensor:
    """Return the targets of a chunk that has `start` images before it."""
    count = len(chunk.x)
    if targets.ndim and len(targets) < start + count:
        raise ValueError(f"There are {len(targets)} targets, but more images than that.")
    classes = targets[start : start + count] if targets.ndim else targets.repeat(count)
    return checked_labels(classes, count, chunk.num_classes, "targets")


def for_each_image(targets: Tensor, count: int) -> Tensor:
    """Return a target for each of `count` images, or raise if their numbers differ."""
    if not targets.ndim:
        return targets.repeat(count)
    if len(targets) != count:
        raise ValueError(f"There are {len(targets)} targets for {count} images.")
    return targets.flatten().long()
