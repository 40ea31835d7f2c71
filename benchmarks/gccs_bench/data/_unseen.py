"""Keeping training images out of a user's test set."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from ..measures import WarningRecord
from ._dataset import Dataset, Split
from ._images import ImageFiles
from ._splits import TEST

_TEST_SHARE = 0.2
_OVERLAP_SHARE = 0.002  # CIFAR-100 itself has about half of this.
_MOST_DECODED = 50_000  # Of a training split that is read only to find test images in it.


def with_unseen_test_images(data: Dataset, decodes_all: bool) -> Dataset:
    """With a fifth held out if it has no test images, and otherwise without training images."""
    if not len(data.train):
        return data
    if not len(data.test):
        train, test = data.train.hold_out(_TEST_SHARE)
        return replace(data, train=train, test=test)
    trained_on = data.train.digests() if decodes_all else _readable_digests(data.train, data.test)
    if not len(test := data.test.without(trained_on)):
        raise ValueError(
            f"Every test image in {data.name} is also a training image. Give it test images of "
            "their own, or none, and a fifth is held out."
        )
    if copies := len(data.test) - len(test):
        note = f"Left out {copies:,} test images that are copies of training images."
        return replace(data, test=test, notes=(*data.notes, note))
    return data


def shared_images(images: Split, others: Collection[bytes]) -> int:
    """Zero where they are as few as public data sets have."""
    count = sum(one.digest in others for one in images.facts())
    return count if count > _OVERLAP_SHARE * len(images) else 0


def fifth_held_out_for(checkpoint: Path, data: Dataset) -> tuple[Split, list[WarningRecord]]:
    """For a checkpoint that was trained on this pool of images, but does not record which."""
    rest, fifth = data.test.hold_out(_TEST_SHARE, copies_together=False)
    return fifth.without(rest.digests()), changed_since(checkpoint, data)


def changed_since(checkpoint: Path, data: Dataset) -> list[WarningRecord]:
    """Likewise. A new file changes its folder's time."""
    if data.path is None or TEST in data.stated_splits:
        return []
    folders = (path for path in data.path.rglob("*") if path.is_dir())
    if not any(path.stat().st_mtime > checkpoint.stat().st_mtime for path in folders):
        return []
    detail = (
        f"{data.name} is newer than this checkpoint, which does not record its training images. If "
        "files were added or removed, the held-out fifth now has images that it was trained on."
    )
    return [WarningRecord("changed folder", detail)]


def _readable_digests(train: Split, test: Split) -> set[bytes]:
    """A broken training image is no concern of an audit's."""
    if not isinstance(files := train.images, ImageFiles):
        return train.digests()
    if len(train) > _MOST_DECODED:  # Then only plain copies are found.
        sizes = torch.tensor([path.stat().st_size for path in files.paths])
        train = train[torch.isin(sizes[train.positions], sizes[test.positions])]
    digests = set()
    for at in range(len(train)):
        with suppress(ValueError):
            digests |= train[at : at + 1].digests()
    return digests
