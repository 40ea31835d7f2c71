"""Faults in a user's data that would bend a figure."""

from collections.abc import Collection, Iterator
from pathlib import Path

from ..warning import WarningRecord
from ._dataset import Split

_NARROW_RANGE = 0.25
_OVERLAP_SHARE = 0.002  # CIFAR-100 itself has about half of this.


def shared_images(images: Split, others: Collection[bytes]) -> int:
    """Zero where they are as few as public data sets have."""
    count = sum(one.digest in others for one in images.facts())
    return count if count > _OVERLAP_SHARE * len(images) else 0


def overlap(test: Split, trained: Collection[bytes]) -> Iterator[WarningRecord]:
    if count := shared_images(test, trained):
        yield WarningRecord(
            "train-test overlap",
            f"{count:,} of {len(test):,} test images are duplicates of "
            "training images, which inflates every figure. Remove them from the test set.",
        )


def changed_since(folder: Path, checkpoint: Path) -> Iterator[WarningRecord]:
    """For a checkpoint with no record of its images. A new file changes its folder's time."""
    folders = (path for path in folder.rglob("*") if path.is_dir())
    if any(path.stat().st_mtime > checkpoint.stat().st_mtime for path in folders):
        yield WarningRecord(
            "changed folder",
            f"{folder.resolve().name} is newer than this checkpoint, which does "
            "not record its training images. If files were added or removed, the held-out fifth "
            "now has images that it was trained on.",
        )


def narrow_range(images: Split, split: str) -> Iterator[WarningRecord]:
    facts = images.facts()
    low, high = min(one.low for one in facts), max(one.high for one in facts)
    if high - low <= _NARROW_RANGE:
        yield WarningRecord(
            "narrow range",
            f"the {split} images use only {low:.3g} to {high:.3g} of the range 0 to 1, so they "
            "are nearly blank and eps is large beside them. Were they divided by 255 twice? "
            "Rescale them.",
        )
