"""The file `OUT.sketches`, by which a model's training images are recognised when saved again.

It holds a thumbnail of each image. People pass on a model's file, and often its whole folder, so
this file lies beside the command's output and never inside it.
"""

import base64
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gccs_plugin.preprocessing.steps import Size
from gccs_plugin.storage.files import write_atomically

from ..rendering import note
from ..storage import RecordFormat
from ._dataset import Dataset, Split, first_duplicates
from ._sketches import SKETCH, as_sketches, candidates, look_alike

MOST_AMBIGUOUS = 0.03  # Past this share, sketches cannot tell this kind of image apart.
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
    out: Path, data: Dataset, *splits: Split, earlier: Iterable[Sketched] = ()
) -> None:
    """Write sketches of these splits of `data`, and `earlier` ones, beside a file or a folder.

    Built-in data needs none, since `--trained-on` finds its copies by its name. A failure costs
    only a note: the model is whole without this file, and an audit then says what it assumed.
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


def read_sketches(model_file: Path) -> Iterator[Sketched]:
    """Yield the sketches that lie beside a model's file, or beside either folder above it."""
    model_file = model_file.expanduser().resolve()
    for place in (model_file, *model_file.parents[:2]):
        with suppress(OSError, ValueError):
            yield from _FORMAT.read(_beside(place)).images


def embedded_sketches(text: str) -> frozenset[Sketched]:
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


def sketch_array(images: Iterable[Sketched]) -> np.ndarray:
    return as_sketches(image.sketch_bytes for image in images)


def _unambiguous(splits: Sequence[Split], data: Dataset) -> list[Sketched]:
    """Leave out each sketch that fits another picture here, since it would fit unseen ones too."""
    images = [
        Sketched(_text(sketch), _text(facts.digest), label, facts.lossless_size)
        for split in splits
        for sketch, facts, label in zip(
            split.sketches(), split.facts(), data.names_of(split), strict=True
        )
    ]
    if not images:
        return []
    sketches, labels = sketch_array(images), np.array([image.label for image in images])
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
