"""The images for an audit, which trains nothing and so needs only a test set."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from gccs_plugin.preprocessing.steps import Resizing, Size

from ..experiment import FileFormat
from ..public_paths import public_path
from ..warning import WarningRecord
from ._arrays import read_splits
from ._catalogue import BUILT_IN, load_dataset, names_image_files
from ._dataset import ImagesInMemory, ResizedArrays, Split
from ._flaws import narrow_range, overlap
from ._folder import in_order, labelled
from ._images import ImageFiles
from ._listing import read_layout
from ._splits import TEST, TRAIN, split_kind
from ._test_images import TEST_SHARE, unseen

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
    path: Path = Path()
    is_training_split: bool = False  # Whether a training split was all that there was.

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
        rest, fifth = self.split.hold_out(TEST_SHARE, copies_together=False)
        return unseen(fifth, rest.digests())

    def sources(self, split: Split) -> list[str] | list[int]:
        """Each image's file, or its index in the arrays."""
        if not isinstance(split.images, ImageFiles):
            return split.positions.tolist()
        top = self.path if self.path.is_dir() else self.path.parent
        return [public_path(split.images.paths[at], top) for at in split.positions.tolist()]

    def fitted(self, split: Split, channels: int, resizing: Resizing) -> Split:
        shape, resize = (channels, *resizing.size), resizing.function
        if isinstance(split.images, ImageFiles):
            return replace(split, images=replace(split.images, shape=shape, resize=resize))
        if resize is not None:
            assert isinstance(split.images, ImagesInMemory)
            return replace(split, images=ResizedArrays(split.images, shape, resize))
        if shape == self.shape:
            return split
        if (self.shape[0], *shape[1:]) != (1, *self.shape[1:]):
            raise ValueError(
                f"{self.name} has {self.shape} images. Only image folders are resized, so it "
                f"cannot be read at {shape}."
            )
        x, y = split.tensors()
        return Split.whole(ImagesInMemory(x.expand(-1, *shape)), y)

    def flaws(self, sample: Split, knows_training_images: bool) -> list[WarningRecord]:
        if self.is_built_in:
            return []
        found = [*self.warnings, *narrow_range(sample, "test")]
        if knows_training_images:
            return found
        if self.train is not None:
            found += overlap(sample, self._training_digests(sample))
        elif split_kind(self.path.resolve().stem) == TRAIN:
            detail = (
                f"{self.name} is named like a training split. If the model was trained on these "
                "images, every figure is inflated."
            )
            found.append(WarningRecord("training split", detail))
        return found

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


def load_test_set(source: str, data_dir: Path, choices: FileFormat) -> TestSet:
    path = Path(source).expanduser()
    if source in BUILT_IN or not path.exists():
        data = load_dataset(source, data_dir)
        return TestSet(data.name, data.test, data.class_names, data.train, is_built_in=True)
    if not names_image_files(path):
        splits, names = read_splits(path, choices)
        return TestSet(
            path.resolve().name,
            splits.get(TEST) or splits.get(None) or splits[TRAIN],
            names,
            splits.get(TRAIN) if TEST in splits else None,
            path=path,
            is_training_split=list(splits) == [TRAIN],
        )

    layout = read_layout(path, choices.label_column)
    listing = layout.test or layout.whole or layout.train or {}
    names = in_order({*listing, *(layout.train or ())})
    tested = labelled([listing], names, choices)
    assert isinstance(tested.images, ImageFiles)
    return TestSet(
        path.resolve().name,
        replace(tested, images=tested.images.with_known_depth()),
        names,
        labelled([layout.train], names, choices) if layout.train and layout.test else None,
        tuple(layout.warnings),
        unsplit_folder=None if layout.test else path,
        path=path,
        is_training_split=not (layout.test or layout.whole),
    )


def with_training_images(data: TestSet) -> TestSet:
    """With a fifth held out if it has no test images, and otherwise without training images."""
    if data.train is None:
        if split_kind(data.path.resolve().stem) == TEST:
            raise ValueError(f"{data.name} has test images only. Name data with training images.")
        train, test = data.split.hold_out(TEST_SHARE)
    elif data.is_built_in:
        return data
    else:
        train = data.train
        if isinstance(train.images, ImageFiles):
            train = replace(train, images=train.images.with_known_depth())
        if not len(test := unseen(data.split, train.digests())):
            raise ValueError(f"Every test image in {data.name} is also a training image.")
    return replace(data, split=test, train=train, unsplit_folder=None, is_training_split=False)
