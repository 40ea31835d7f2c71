"""Recording a model's training images, so that no audit takes them for unseen ones.

The model's own file holds only one-way digests, which find exact copies. Sketches find resized or
recompressed copies too, but each holds a thumbnail of its image. People pass on a model's file, and
often its whole folder, so the sketches are in a separate file that lies beside the command's output
and never inside it.
"""

import base64
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gccs_plugin._support.files import write_atomically
from gccs_plugin._support.preprocessing import Size

from ..rendering.progress import note
from ..storage.records import RecordFormat
from .dataset import DIGEST_BYTES, TEST, VALIDATION, DataSplits, Split, first_duplicates
from .duplicates import SKETCH, as_sketches, candidates, look_alike
from .functions import TorchImages, names_function
from .image_files import ImageFiles
from .names import comparable_labels
from .split_names import split_kind

MOST_AMBIGUOUS = 0.03  # Past this fraction, sketches cannot tell this kind of image apart.
_MOST_EMBEDDED = 500_000  # No release wrote more, and a small file must not unpack to a huge one.


class Sketched(NamedTuple):
    """Describes one image. Sketches that were embedded in a model have only the first field."""

    sketch: str  # In base64.
    digest: str = ""  # In base64.
    label: str = ""
    lossless_size: Size | None = None

    @property
    def sketch_bytes(self) -> bytes:
        return base64.b64decode(self.sketch)

    @property
    def digest_bytes(self) -> bytes:
        return base64.b64decode(self.digest)


@dataclass(frozen=True)
class _SketchFile:
    images: list[Sketched]

    def __post_init__(self) -> None:
        for image in self.images:
            if len(image.sketch_bytes) != SKETCH.itemsize or not image.digest_bytes:
                raise ValueError("A sketch is damaged.")


_FORMAT = RecordFormat(".sketches", "gccs-sketches", 1, _SketchFile)


def write_sketches(
    out: Path, data: DataSplits, *splits: Split, earlier: Iterable[Sketched] = ()
) -> None:
    """Write sketches of these splits of `data`, and `earlier` ones, beside a file or a folder.

    Built-in data needs none, since `--trained-on` finds its copies by its name. A failure to write
    is only logged: the model works without this file, and an audit then says what it assumed.
    """
    own = [split for split in splits if len(split) and not split.is_built_in]
    images = [*(image for image in earlier if image.digest), *_unambiguous(own, data)]
    if not images:
        return
    path = _beside(out.expanduser().resolve())
    try:
        if path.exists():
            _FORMAT.read(path)  # This raises for any file but one of ours.
        write_atomically(path, _FORMAT.encoded(_SketchFile(sorted(set(images), key=str))))
    except (OSError, ValueError) as error:
        note(f"No sketches were written, so audits will recognise only exact copies. {error}")
    else:
        note(f"{path} has a thumbnail of each training image. Do not pass it on with a model.")


def _read_sketches(model_file: Path) -> Iterator[Sketched]:
    """Yield the sketches that lie beside a model's file, or beside either folder above it."""
    model_file = model_file.expanduser().resolve()
    for place in (model_file, *model_file.parents[:2]):
        with suppress(OSError, ValueError):
            yield from _FORMAT.read(_beside(place)).images


def _embedded_sketches(text: str) -> frozenset[Sketched]:
    """Return the sketches that a release before 0.4 stored in a model's own file."""
    stream, size = zlib.decompressobj(), SKETCH.itemsize
    try:
        joined = stream.decompress(base64.b64decode(text), _MOST_EMBEDDED * size + 1)
    except zlib.error:
        joined = b""
    if not stream.eof or len(joined) % size:
        raise ValueError("Its sketches of the training images are damaged.")
    return frozenset(
        Sketched(_text(joined[start : start + size])) for start in range(0, len(joined), size)
    )


def _sketch_array(images: Iterable[Sketched]) -> np.ndarray:
    return as_sketches(image.sketch_bytes for image in images)


def _unambiguous(splits: Sequence[Split], data: DataSplits) -> list[Sketched]:
    """Return the sketches of these splits, without any that match two different pictures.

    Such a sketch would match unseen images too. If too many do, none is returned.
    """
    images = [
        Sketched(_text(sketch), _text(facts.digest), label, facts.lossless_size)
        for split in splits
        for sketch, facts, label in zip(
            split.sketches(), split.facts(), data.names_of(split), strict=True
        )
    ]
    if not images:
        return []
    sketches, labels = _sketch_array(images), np.array([image.label for image in images])
    firsts = first_duplicates(*splits).numpy()
    rows, others = candidates(sketches, sketches, labels, labels).T
    is_ambiguous = look_alike(sketches[rows], sketches[others]) & (firsts[rows] != firsts[others])
    ambiguous = {images[row].sketch for row in rows[is_ambiguous]}
    kept = [image for image in images if image.sketch not in ambiguous]
    return kept if len(kept) >= (1 - MOST_AMBIGUOUS) * len(images) else []


def _beside(path: Path) -> Path:
    return path.parent / f"{path.name}{_FORMAT.file}"


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()


_TRANSFORMS = "transforms"


@dataclass(frozen=True)
class ImageRecord:
    """Records the images that a model has seen.

    Attributes:
        digests: One for each image's pixels.
        prepared: How any images that were not read from files had been prepared: by a user's
            `transforms`, or as arrays of a size such as `24x24`.
        model_files: The files that held this record, beside which its sketches may lie.
        embedded: The sketches that releases before 0.4 wrote into the model's own file.
    """

    digests: frozenset[bytes]
    prepared: frozenset[str] = frozenset()
    model_files: frozenset[Path] = frozenset()
    embedded: frozenset[Sketched] = frozenset()

    @classmethod
    def of(cls, *splits: Split) -> "ImageRecord":
        return cls(digests_of(splits), frozenset(filter(None, map(_preparation, splits))))

    @classmethod
    def read(cls, stored: Mapping[str, Any], model_file: Path | None) -> "ImageRecord | None":
        """Return the record among a model's stored keys, if there is one."""
        if "images" not in stored:
            return None
        joined = base64.b64decode(stored["images"])
        digests = (
            joined[start : start + DIGEST_BYTES] for start in range(0, len(joined), DIGEST_BYTES)
        )
        prepared = set(str(stored.get("prepared", "")).split())
        if names_function(str(stored.get("dataset"))):  # Older checkpoints say only this.
            prepared.add(_TRANSFORMS)
        return cls(
            frozenset(digests),
            frozenset(prepared),
            frozenset([model_file] if model_file else []),
            _embedded_sketches(stored["sketches"]) if "sketches" in stored else frozenset(),
        )

    def stored(self) -> dict[str, str]:
        """Return the keys for a model's file. No image can be recovered from them."""
        keys = {"images": base64.b64encode(b"".join(sorted(self.digests))).decode()}
        return keys | {"prepared": " ".join(sorted(self.prepared))} if self.prepared else keys

    def __or__(self, other: "ImageRecord") -> "ImageRecord":
        return ImageRecord(
            self.digests | other.digests,
            self.prepared | other.prepared,
            self.model_files | other.model_files,
            self.embedded | other.embedded,
        )

    @cached_property
    def sketches(self) -> list[Sketched]:
        """The available sketches. One from a file counts only if the record has its digest."""
        beside = (image for path in self.model_files for image in _read_sketches(path))
        return [*self.embedded, *{image for image in beside if image.digest_bytes in self.digests}]

    def has_seen(self, images: Split, data: DataSplits) -> Tensor:
        """Return whether each of these test or validation images of `data` is a recorded one."""
        if images.is_built_in:  # Only exact copies are left out of a built-in test set.
            return has_digest_in(images, self.digests)
        # The recorded file may be one that was left out as a duplicate of another test image.
        pool = data.pool if data.pool and images is data.test else images
        # A test image with the pixels of a training image is here only if their labels differ.
        is_seen = has_digest_in(pool, self.digests - digests_of([data.train]))
        is_seen[[row for row, _ in self._matches(pool, data)]] = True
        firsts = first_duplicates(pool)
        return torch.isin(images.positions, pool.positions[torch.isin(firsts, firsts[is_seen])])

    def finds_copies_in(self, data: DataSplits) -> bool:
        """Return whether a recorded image would be found in `data` even if it was saved again."""
        if self._may_be_altered(data):
            return self._is_all_in(data)
        has_sketches = len(self.sketches) >= (1 - MOST_AMBIGUOUS) * len(self.digests)
        return has_sketches or self.digests <= digests_of(data.splits)

    def is_blind_to(self, data: DataSplits) -> bool:
        """Return whether recorded images could pass as unseen test images of `data`."""
        return self.needs_proof(data) and not self._is_all_in(data)

    def needs_proof(self, data: DataSplits) -> bool:
        """Return whether `data` counts as unseen only once every recorded image is found in it.

        That is so if it has no stated test split, and the recorded images may be altered ones.
        """
        name = data.path.resolve().stem if data.path else ""
        is_stated = TEST in data.stated_splits or split_kind(name) in (TEST, VALIDATION)
        return not is_stated and self._may_be_altered(data)

    def _may_be_altered(self, data: DataSplits) -> bool:
        """Return whether the recorded images may be crops or other variants of those in `data`."""
        return any({form} != _sizes(data.test) for form in self.prepared)

    def _is_all_in(self, data: DataSplits) -> bool:
        matched = (image for split in data.splits for _, image in self._matches(split, data))
        return self.digests <= digests_of(data.splits) | {image.digest_bytes for image in matched}

    def _matches(self, images: Split, data: DataSplits) -> list[tuple[int, Sketched]]:
        """Return the rows of `images` that look like a recorded image which `data` lacks."""
        if not self.sketches:
            return []
        # If `data` has the recorded image itself, its pixels are compared and not its sketch.
        equal = (split[has_digest_in(split, self.digests)] for split in data.splits)
        at_hand = {sketch for split in equal for sketch in split.sketches()}
        absent = [image for image in self.sketches if image.sketch_bytes not in at_hand]
        if not absent:
            return []
        labels, their_labels = data.names_of(images), [image.label for image in absent]
        if not comparable_labels(data.class_names, {image.label for image in self.sketches}):
            labels, their_labels = [""] * len(images), [""] * len(absent)
        these, those = as_sketches(images.sketches()), _sketch_array(absent)
        pairs = candidates(these, those, np.array(labels), np.array(their_labels))
        facts = images.facts()
        return [
            (row, absent[other])
            for row, other in pairs[look_alike(these[pairs[:, 0]], those[pairs[:, 1]])].tolist()
            if (size := facts[row].lossless_size) is None or size != absent[other].lossless_size
        ]


def digests_of(splits: Iterable[Split]) -> frozenset[bytes]:
    return frozenset(image.digest for split in splits for image in split.facts())


def has_digest_in(images: Split, digests: frozenset[bytes]) -> Tensor:
    return torch.tensor([image.digest in digests for image in images.facts()], dtype=torch.bool)


def unrecognisable(model: str, data: DataSplits) -> str:
    """Return the sentence that says why a model's training images cannot be found in `data`."""
    return (
        f"{model} was trained on transformed images or arrays, which cannot all be matched with "
        f"the images of {data.name}, so nothing says which of those it has seen."
    )


def _preparation(split: Split) -> str | None:
    """Return a split's entry for `ImageRecord.prepared`, or None for files and built-in data."""
    if split.is_built_in or isinstance(split.images, ImageFiles) or not len(split):
        return None
    return _TRANSFORMS if isinstance(split.images, TorchImages) else _sizes(split).pop()


def _sizes(split: Split) -> set[str]:
    return {f"{height}x{width}" for height, width in split.sizes()}
