"""The images for an audit, which trains nothing and so needs only a test set."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from ..warning import WarningRecord
from ._catalogue import BUILT_IN, load_dataset
from ._dataset import ImagesInMemory, Split
from ._flaws import flaws, overlap
from ._folder import TEST_SHARE, in_order, labelled
from ._images import ImageFiles, Resize, Size
from ._listing import read_layout
from ._npz import read_test_arrays

_MOST_DECODED = 50_000  # Of a train split that is read only to find test images in it.


@dataclass(frozen=True)
class TestSet:
    name: str
    split: Split
    class_names: tuple[str, ...]
    train: Split | None = None
    warnings: tuple[WarningRecord, ...] = ()
    unsplit_folder: Path | None = None
    is_built_in: bool = False

    @property
    def on_disk(self) -> bool:
        return isinstance(self.split.images, ImageFiles)

    @cached_property
    def sizes(self) -> Counter[Size]:
        if isinstance(self.split.images, ImageFiles):
            return self.split.images.sizes(self.split.positions)
        _, _, height, width = self.split[:1].tensors()[0].shape
        return Counter({(height, width): len(self.split)})

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The commonest size, with one channel if every image is grey."""
        (height, width), images = self.sizes.most_common(1)[0][0], self.split.images
        if isinstance(images, ImageFiles):
            return 3 if images.any_colour(self.split.positions) else 1, height, width
        return self.split[:1].tensors()[0].shape[1], height, width

    def held_out_fifth(self) -> Split:
        """What `gccs train` would not have trained on, if the folder is as it was then."""
        return self.split.hold_out(TEST_SHARE)[1]

    def sources(self, split: Split) -> list[str] | list[int]:
        """Each image's file, or its index in the arrays."""
        if isinstance(split.images, ImageFiles):
            return [split.images.paths[at].as_posix() for at in split.positions.tolist()]
        return split.positions.tolist()

    def fitted(self, split: Split, shape: tuple[int, int, int], resize: Resize | None) -> Split:
        if isinstance(split.images, ImageFiles):
            return replace(split, images=replace(split.images, shape=shape, resize=resize))
        if shape == self.shape:
            return split
        if (self.shape[0], *shape[1:]) != (1, *self.shape[1:]):
            raise ValueError(
                f"{self.name} has {self.shape} images. Only image folders are resized, so it "
                f"cannot be read at {shape}."
            )
        x, y = split.tensors()
        return Split.whole(ImagesInMemory(x.expand(-1, *shape)), y)

    def flaws(self, sample: Split) -> list[WarningRecord]:
        if self.is_built_in:
            return []
        trained = self._training_digests(sample) if self.train is not None else set()
        return [*self.warnings, *flaws(sample), *overlap(sample, trained)]

    def _training_digests(self, sample: Split) -> set[bytes]:
        assert self.train is not None
        train, files = self.train, self.train.images
        if not isinstance(files, ImageFiles):
            return {one.digest for one in train.facts()}
        if len(train) > _MOST_DECODED:  # Then only plain copies are found.
            assert isinstance(sample.images, ImageFiles)
            sizes = {sample.images.paths[at].stat().st_size for at in sample.positions.tolist()}
            train = train[torch.tensor([path.stat().st_size in sizes for path in files.paths])]
        digests = set()
        for at in range(len(train)):
            with suppress(ValueError):  # A broken training image is no concern of an audit's.
                digests.add(train[at : at + 1].facts()[0].digest)
        return digests


def load_test_set(source: str, data_dir: Path) -> TestSet:
    path = Path(source).expanduser()
    if source in BUILT_IN or not path.exists():
        data = load_dataset(source, data_dir)
        return TestSet(data.name, data.test, data.class_names, is_built_in=True)
    if not path.is_dir():
        train, test, names = read_test_arrays(path)
        return TestSet(path.name, test, names, train)

    layout = read_layout(path)
    tested = layout.test or layout.whole or layout.train or {}
    names = in_order({*tested, *(layout.train or ())})
    return TestSet(
        path.resolve().name,
        labelled([tested], names),
        names,
        labelled([layout.train], names) if layout.train and layout.test else None,
        tuple(layout.warnings),
        unsplit_folder=None if layout.test else path,
    )
