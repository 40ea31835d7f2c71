"""Labelled images behind one interface, and the subsets that are drawn from them."""

import hashlib
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gccs_plugin._support.preprocessing import Resizing, Size

from ..measures import WarningRecord
from ..options.sections import FileFormat, Regime
from ..rendering.progress import track
from .duplicates import as_sketches, first_near_duplicates, sketch

TRAIN, TEST, VALIDATION = "train", "test", "validation"


_STATISTICS_SAMPLE = 2000  # More images would hardly change a channel's mean.
_LEAST_STD = 1e-3  # A constant channel must not be divided by zero.
_NARROW_RANGE = 0.25  # Images that span no more of [0, 1] draw a warning.
_USUAL_BATCH = 128
DIGEST_BYTES = 8

Shape = tuple[int, int, int]  # Channels, height and width.


class Facts(NamedTuple):
    """Describes one image as it is stored, before any resizing."""

    digest: bytes
    low: float
    high: float
    coloured: bool = False
    transparent: bool = False
    lossless_size: Size | None = None  # None if a codec such as JPEG has changed its pixels.
    unrounded: bytes = b""  # A digest of all its bits, if it has more than the 8 of `digest`.


def _digest(pixels: np.ndarray) -> bytes:
    """Return a one-way digest of an image's bytes, or of its floats in [0, 1] at 16 bits.

    Checkpoints store the digests of H×W×3 bytes, so the formula is part of their format.
    """
    if pixels.dtype != np.uint8:
        pixels = (pixels * 65535).round().astype(np.uint16)
    return hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:DIGEST_BYTES]


def rgb_bytes(values: np.ndarray) -> np.ndarray:
    """Turn H×W×C bytes, or floats in [0, 1], into H×W×3 bytes, as an RGB file would hold them."""
    if values.dtype != np.uint8:
        values = (values * 255).round().astype(np.uint8)
    return np.broadcast_to(values, (*values.shape[:2], 3))


def lossless_facts(values: np.ndarray) -> Facts:
    """Describe an image of H×W×C bytes, or of floats in [0, 1]."""
    is_bytes = values.dtype == np.uint8
    white = 255 if is_bytes else 1
    return Facts(
        _digest(rgb_bytes(values)),
        float(values.min()) / white,
        float(values.max()) / white,
        lossless_size=(values.shape[0], values.shape[1]),
        unrounded=b"" if is_bytes else _digest(values),
    )


def as_floats(pixels: Tensor) -> Tensor:
    """Scale bytes to [0, 1], keeping their layout. Floats are returned as they are."""
    if pixels.dtype != torch.uint8:
        return pixels
    if not pixels.is_cpu:
        return pixels.float().div_(255)
    # NumPy asks for huge pages and torch does not, which makes a large batch four times as slow.
    return torch.from_numpy(np.empty_like(pixels.numpy(), np.float32)).copy_(pixels).div_(255)


def resized_together(pictures: Iterable[Image.Image], channels: int, resizing: Resizing) -> Tensor:
    """Resize the pictures into one batch. A colour pipeline also serves a network for grey ones."""

    def scaled(picture: Image.Image) -> Tensor:
        return torch.tensor(np.atleast_3d(np.asarray(resizing.scaled(picture)))).permute(2, 0, 1)

    resize, mode = resizing.function or scaled, "L" if channels == 1 else "RGB"
    images = [resize(picture.convert(mode))[:channels] for picture in pictures]
    if other := next((image.shape for image in images if image.shape[1:] != resizing.size), None):
        raise ValueError(
            f"The model's own resizing keeps each image's proportions, and so gives shapes such as "
            f"{tuple(other[1:])} and {resizing.size}. An audit needs one: pass --image-size."
        )
    return torch.stack(images)


class Images(Protocol):
    """A store of images, such as arrays or files, which are addressed by their positions."""

    def read(self, positions: Tensor) -> Tensor:
        """Return N×C×H×W images, as bytes or as float32 in [0, 1]."""

    def digest(self) -> str:
        """Return a text that changes when any image does."""

    def facts(self, positions: Tensor) -> list[Facts]: ...

    def sketches(self, positions: Tensor) -> list[bytes]: ...

    def stored_pixels(self, position: int, /) -> np.ndarray:
        """Return one image as H×W×3 bytes, before any resizing."""

    def sizes(self, positions: Tensor) -> Counter[Size]:
        """Count the sizes at which these images are stored."""

    def channels(self, positions: Tensor) -> int:
        """Return how many channels they are stored with. Files have one if all are grey."""


class LosslessImages(Images):
    """Images of one shape that come from arrays or tensors, and not from files."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = cast(Shape, tuple(shape))
        self._facts: dict[int, Facts] = {}
        self._sketches: dict[int, bytes] = {}

    @abstractmethod
    def values(self, position: int) -> np.ndarray:
        """Return one image as H×W×C bytes, or floats in [0, 1], before any resizing."""

    def facts(self, positions: Tensor) -> list[Facts]:
        for position in positions.tolist():
            if position not in self._facts:
                self._facts[position] = lossless_facts(self.values(position))
        return [self._facts[position] for position in positions.tolist()]

    def sketches(self, positions: Tensor) -> list[bytes]:
        missing = [position for position in positions.tolist() if position not in self._sketches]
        for position in track(missing, "Sketching images"):
            self._sketches[position] = sketch(self.stored_pixels(position))
        return [self._sketches[position] for position in positions.tolist()]

    def stored_pixels(self, position: int) -> np.ndarray:
        return rgb_bytes(self.values(position))

    def sizes(self, positions: Tensor) -> Counter[Size]:
        return Counter({self.shape[1:]: len(positions)})

    def channels(self, positions: Tensor) -> int:
        return self.shape[0]


class ImagesInMemory(LosslessImages):
    """Images in one N×C×H×W tensor, of bytes or of float32 in [0, 1]."""

    def __init__(self, pixels: Tensor) -> None:
        super().__init__(pixels.shape[1:])
        self.pixels = pixels.contiguous()

    def read(self, positions: Tensor) -> Tensor:
        return self.pixels.index_select(0, positions)

    def digest(self) -> str:
        return hashlib.sha256(self.pixels.numpy().data).hexdigest()

    def values(self, position: int) -> np.ndarray:
        return self.pixels.numpy()[position].transpose(1, 2, 0)


class ResizedArrays(ImagesInMemory):
    """Images in memory that are resized for a model as they are read."""

    def __init__(self, source: ImagesInMemory, bands: int, resizing: Resizing) -> None:
        super().__init__(source.pixels)
        self._facts, self._sketches = source._facts, source._sketches
        self.bands, self.resizing = bands, resizing

    def read(self, positions: Tensor) -> Tensor:
        pictures = (Image.fromarray(self.stored_pixels(index)) for index in positions.tolist())
        return resized_together(pictures, self.bands, self.resizing)

    def digest(self) -> str:
        return f"{super().digest()} at {self.bands, *self.resizing.size}"


@dataclass(frozen=True)
class Split:
    """Some of the images of a store, with their labels. A row is an index into this split."""

    images: Images
    positions: Tensor
    labels: Tensor
    is_built_in: bool = False  # Then only equal images are duplicates, so its splits are fixed.

    @classmethod
    def whole(cls, images: Images, labels: Tensor, *, is_built_in: bool = False) -> "Split":
        """Return a split that holds every image of the store."""
        return cls(images, torch.arange(len(labels)), labels.long(), is_built_in)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> "Split":
        return Split(self.images, self.positions[rows], self.labels[rows], self.is_built_in)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Return the images as N×C×H×W floats in [0, 1], and their labels."""
        pixels = self.images.read(self.positions).to(memory_format=torch.contiguous_format)
        return as_floats(pixels.contiguous()), self.labels

    @property
    def shape(self) -> Shape:
        """The shape of each image that `tensors` gives."""
        _, channels, height, width = self[:1].tensors()[0].shape
        return channels, height, width

    def sizes(self) -> Counter[Size]:
        return self.images.sizes(self.positions)

    def stored_shape(self) -> Shape:
        """Return the commonest shape of the images, before any resizing."""
        return self.images.channels(self.positions), *self.sizes().most_common(1)[0][0]

    def facts(self) -> list[Facts]:
        return self.images.facts(self.positions)

    def sketches(self) -> list[bytes]:
        return self.images.sketches(self.positions)

    def has_duplicate_in(self, other: "Split") -> Tensor:
        """Return whether each image has a duplicate in `other`, whose labels mean the same."""
        return first_duplicates(other, self)[len(other) :] < len(other)

    def renumbered(self, old_names: Sequence[str], new_names: Sequence[str]) -> "Split":
        """Return the split with labels that index `new_names` in place of `old_names`."""
        places = {name: index for index, name in enumerate(new_names)}
        moved = torch.tensor([places[name] for name in old_names])
        return replace(self, labels=moved[self.labels])

    def batches(self, size: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        size = size or _USUAL_BATCH
        for start in range(0, len(self), size):
            yield self[start : start + size].tensors()

    def sample(self, count: int | None, seed: int = 0) -> "Split":
        """Draw a fixed random sample, of which every smaller sample is a part."""
        return self[self._shuffled(seed)[:count]]

    def hold_out(
        self, share: float, fold: int = 0, *, copies_together: bool = True
    ) -> tuple["Split", "Split"]:
        """Hold out a fraction of each class, and return the remaining and the held-out images.

        At least one image of each class remains. Each `fold` holds out the next images of a fixed
        order, so folds are disjoint until they have used a class up. With `copies_together`,
        duplicates stay on the same side.
        """
        originals = first_duplicates(self) if copies_together else torch.arange(len(self))
        order = self._shuffled()
        order = order[originals[order] == order]
        by_class = order[self.labels[order].argsort(stable=True)]
        held = torch.zeros(len(self), dtype=torch.bool)
        for rows in by_class.split(self.labels[order].bincount().tolist()):
            size = min(max(round(share * len(rows)), 1), len(rows) - 1)
            held[rows.roll(-fold * size)[:size]] = True
        if not held.any():
            raise ValueError("Cannot hold out any image: each class has only one, or copies of it.")
        return self[~held[originals]], self[held[originals]]

    def _shuffled(self, seed: int = 0) -> Tensor:
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))


def first_duplicates(*splits: Split) -> Tensor:
    """Return, for each image, the index of the first one with the same picture and label.

    The indices run through all the splits in turn.
    """
    facts = [image for split in splits for image in split.facts()]
    labels = torch.cat([split.labels for split in splits]).numpy()
    # An image of 8 bits can only be compared with a deeper one at 8 bits.
    is_deep = all(image.unrounded for image in facts)
    digests = [image.unrounded if is_deep else image.digest for image in facts]
    first: dict[tuple[bytes, int], int] = {}
    keys = zip(digests, labels.tolist(), strict=True)
    first_equal = np.array([first.setdefault(key, row) for row, key in enumerate(keys)], np.int64)

    sizes = {image.lossless_size for image in facts}
    if all(split.is_built_in for split in splits) or (len(sizes) <= 1 and None not in sizes):
        return torch.from_numpy(first_equal)
    rows, places = np.unique(first_equal, return_inverse=True)
    sources = [
        (split.images, position) for split in splits for position in split.positions.tolist()
    ]

    def read_pixels(place: int) -> np.ndarray:
        images, position = sources[rows[place]]
        return images.stored_pixels(position)

    first_near = first_near_duplicates(
        as_sketches(chain.from_iterable(split.sketches() for split in splits))[rows],
        labels[rows],
        [digests[row] for row in rows],
        [facts[row].lossless_size for row in rows],
        read_pixels,
    )
    return torch.from_numpy(rows[first_near][places])


class StoredSplits(NamedTuple):
    """Holds the splits as a user's files have them, with notes and warnings about those files."""

    splits: dict[str | None, Split]  # One pool under None, or a training or test split or both.
    class_names: tuple[str, ...]
    notes: Sequence[str] = ()
    warnings: Sequence[WarningRecord] = ()


@dataclass(frozen=True)
class DataSplits:
    """The splits of one data set, and what is known about it. An audit's `train` may be empty."""

    name: str
    train: Split
    test: Split
    class_names: tuple[str, ...]
    warnings: tuple[WarningRecord, ...] = ()
    validation: Split | None = None
    notes: tuple[str, ...] = ()  # What was done to the user's files.
    choices: FileFormat = field(default_factory=FileFormat)
    path: Path | None = None  # None for a built-in one, and for a function's.
    # The kinds of split that the user's files have. With none, they are one pool of images.
    stated_splits: frozenset[str] = frozenset({TRAIN, TEST})
    pool: Split | None = None  # The test images, before duplicates among them were left out.
    has_stated_training: bool = False  # Then `test` lacks the images of --trained-on.

    def is_built_in(self, *names: str) -> bool:
        """Return whether it is one of these built-in sets, and not a folder of the same name."""
        return self.path is None and self.name in names

    @property
    def splits(self) -> list[Split]:
        """All of its images, in the splits that have any."""
        return list(filter(None, (self.train, self.pool or self.test, self.validation)))

    def names_of(self, images: Split) -> list[str]:
        """Return the name of each image's class."""
        return [self.class_names[label] for label in images.labels.tolist()]

    @property
    def usual_eps(self) -> float:
        """The default L∞ budget, which is 0.1 for digits and MNIST and otherwise 8/255."""
        return 0.1 if self.is_built_in("digits", "mnist") else 8 / 255

    @cached_property
    def shape(self) -> Shape:
        return self.train.shape

    @cached_property
    def statistics(self) -> tuple[list[float], list[float]]:
        """Each channel's mean and standard deviation, from a sample of the training images."""
        sample = self.train.sample(_STATISTICS_SAMPLE)
        moments = torch.zeros(2, self.shape[0], dtype=torch.float64)
        for x, _ in sample.batches(100):
            powers = torch.stack([x.double(), x.double().square()])
            moments += powers.mean(dim=(3, 4)).sum(dim=1) / len(sample)
        std = (moments[1] - moments[0].square()).clamp_min(_LEAST_STD**2).sqrt()
        return moments[0].round(decimals=4).tolist(), std.round(decimals=4).tolist()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the images, their labels and their splits."""
        digest = hashlib.sha256(json.dumps([self.shape, self.class_names]).encode())
        for split in filter(None, (self.train, self.test, self.validation)):
            digest.update(split.images.digest().encode())
            digest.update(torch.stack([split.positions, split.labels]).numpy().data)
        return digest.hexdigest()[:16]


def narrow_range(images: Split, split: str) -> Iterator[WarningRecord]:
    """Warn if the images use so little of the range 0 to 1 that they were probably misscaled."""
    facts = images.facts()
    low, high = min(image.low for image in facts), max(image.high for image in facts)
    if high - low <= _NARROW_RANGE:
        yield WarningRecord(
            "narrow range",
            f"the {split} images use only {low:.3g} to {high:.3g} of the range 0 to 1, so they "
            "are nearly blank and eps is large beside them. Were they divided by 255 twice? "
            "Rescale them.",
        )


def draw_training_images(pool: Split, regime: Regime, classes: int, seed: int) -> Split:
    """Draw a run's training images, with the regime's size, imbalance and label noise."""
    seed = seed if regime.resample else 0
    if regime.imbalance > 1:
        pool = _long_tail(pool.sample(None, seed), regime.train_images, classes, regime.imbalance)
    elif regime.train_images is not None:
        pool = pool.sample(regime.train_images, seed)
    return _mislabelled(pool, regime.wrong_labels, classes, seed) if regime.wrong_labels else pool


def _long_tail(pool: Split, count: int | None, classes: int, ratio: float) -> Split:
    """Draw classes whose sizes fall geometrically in their order, as in Cui et al. (2019)."""
    shares = ratio ** -torch.linspace(0, 1, classes, dtype=torch.float64)
    shares /= shares.sum()
    most = float((pool.labels.bincount(minlength=classes) / shares).min())
    sizes = (shares * min(most, count or most)).round().long()
    if not sizes.all():
        raise ValueError(
            f"--imbalance {ratio:g} leaves a class with no image. Lower it, or train on more."
        )
    rows = [(pool.labels == label).nonzero()[:size, 0] for label, size in enumerate(sizes)]
    return pool[torch.cat(rows)]


def _mislabelled(images: Split, share: float, classes: int, seed: int) -> Split:
    """Give a fraction of the images a wrong label, drawn evenly from the other classes."""
    generator = torch.Generator().manual_seed(seed + 1)  # `seed` itself sampled the images.
    rows = torch.randperm(len(images), generator=generator)[: round(share * len(images))]
    shifts = torch.randint(1, classes, rows.shape, generator=generator)
    return replace(images, labels=images.labels.index_add(0, rows, shifts) % classes)


def attacked_sample(images: Split, count: int | None, sample: str) -> Split:
    """Choose the images to attack. A smaller sample is always the start of a larger one."""
    return images[:count] if sample == "first" else images.sample(count)


def sample_warnings(images: Split, count: int, sample: str) -> list[WarningRecord]:
    """Warn if `--sample first` takes the start of a test set that is sorted by class."""
    labels = images.labels
    if sample != "first" or count >= len(labels):
        return []
    classes = len(labels.unique())
    if classes == 1 or len(labels.unique_consecutive()) > classes:
        return []
    detail = (
        f"the test images are sorted by class, so the first {count:,} have "
        f"{len(labels[:count].unique())} of the {classes} classes. Use --sample random."
    )
    return [WarningRecord("sorted sample", detail)]
