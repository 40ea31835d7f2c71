"""Keeping training images, and copies of one another, out of a user's test set."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..measures import WarningRecord
from .dataset import TEST, DataSplits, Split, first_duplicates
from .image_files import ImageFiles

_TEST_SHARE = 0.2
_OVERLAP_SHARE = 0.002  # CIFAR-100's own splits share about half as many images as this.
MOST_COMPARED = 50_000  # An audit decodes no more training images than this to find duplicates.


def with_unseen_test_images(data: DataSplits) -> DataSplits:
    """Return the data with test images that duplicate neither training images nor one another.

    If it has no test images, a fifth of each class is held out.
    """
    if not len(data.test):
        train, test = data.train.hold_out(_TEST_SHARE)
        data = _without_repeats(replace(data, train=train, test=test))
        if not shared_images(~torch.isin(test.positions, data.test.positions)):
            return data
        detail = (
            f"{data.name} holds some pictures more than once, so it is smaller than it looks. The "
            f"{len(test):,} held-out images are {len(data.test):,} pictures, and no copy of those "
            "is trained on. Remove the copies, which give their pictures more weight in training."
        )
        return replace(data, warnings=(*data.warnings, WarningRecord("repeated images", detail)))
    if not len(data.train):
        return _without_repeats(data)
    if (seen := data.test.has_duplicate_in(data.train)).all():
        raise ValueError(
            f"Every test image in {data.name} is also a training image. Give it test images of "
            "their own, or none, and a fifth is held out."
        )
    if seen.any():
        note = f"Left out {int(seen.sum()):,} test images that are copies of training images."
        data = replace(data, test=data.test[~seen], notes=(*data.notes, note))
    return _without_repeats(data)


def _without_repeats(data: DataSplits) -> DataSplits:
    """Keep the first of each set of duplicates among the test images."""
    is_first = first_duplicates(data.test) == torch.arange(len(data.test))
    if copies := int((~is_first).sum()):
        note = f"Left out {copies:,} copies of other test images, so that each picture counts once."
        data = replace(data, notes=(*data.notes, note))
    return replace(data, test=data.test[is_first], pool=data.test)


def shared_images(is_shared: Tensor) -> int:
    """Count the shared images, or return zero if the overlap is as small as in public data."""
    count = int(is_shared.sum())
    return count if count > _OVERLAP_SHARE * len(is_shared) else 0


def fifth_held_out_for(checkpoint: Path, data: DataSplits) -> tuple[Split, list[WarningRecord]]:
    """Return the fifth that training held out, for a checkpoint that does not record its images."""
    rest, fifth = (data.pool or data.test).hold_out(_TEST_SHARE, copies_together=False)
    is_kept = ~fifth.has_duplicate_in(rest) & torch.isin(fifth.positions, data.test.positions)
    return fifth[is_kept], changed_since(checkpoint, data)


def changed_since(checkpoint: Path, data: DataSplits) -> list[WarningRecord]:
    """Warn if files were added or removed after a checkpoint that does not record its images.

    Adding or removing a file changes the modification time of its folder.
    """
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


def with_readable_training_images(data: DataSplits) -> DataSplits:
    """Drop broken training images, which an audit reads only to find their duplicates."""
    train, notes = data.train, data.notes
    if not isinstance(files := train.images, ImageFiles):
        return data
    if len(train) > MOST_COMPARED:
        sizes = torch.tensor([path.stat().st_size for path in files.paths])
        train = train[torch.isin(sizes[train.positions], sizes[data.test.positions])]
        notes += ("Among so many training images, only plain copies of test images were sought.",)
    return replace(data, train=train[files.are_readable(train.positions)], notes=notes)
