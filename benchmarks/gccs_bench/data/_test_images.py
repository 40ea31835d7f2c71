"""Keeping training images out of a user's test set."""

from collections.abc import Collection
from dataclasses import replace

import torch

from ._dataset import Dataset, Split
from ._flaws import narrow_range, overlap

TEST_SHARE = 0.2


def with_unseen_test_images(data: Dataset) -> Dataset:
    """With a fifth held out if it has no test images, and otherwise without training images."""
    notes = []
    if len(data.test):
        leaky = data.train, data.test
        train, test = data.train, unseen(data.test, data.train.digests())
        if not len(test):
            raise ValueError(
                f"Every test image in {data.name} is also a training image. Give it test images "
                "of their own, or none, and a fifth is held out."
            )
        if copies := len(data.test) - len(test):
            notes.append(f"Left out {copies:,} test images that are copies of training images.")
    else:
        leaky = data.train.hold_out(TEST_SHARE, copies_together=False)
        train, test = data.train.hold_out(TEST_SHARE)
    return replace(
        data,
        train=train,
        test=test,
        warnings=(*data.warnings, *narrow_range(test, "test"), *narrow_range(train, "training")),
        notes=(*data.notes, *notes),
        leaky_splits=None if torch.equal(test.positions, leaky[1].positions) else leaky,
    )


def with_leaky_splits(data: Dataset) -> Dataset | None:
    """For a stored table that began on them."""
    if data.leaky_splits is None:
        return None
    train, test = data.leaky_splits
    warnings = (*data.warnings, *overlap(test, train.digests()))
    return replace(data, train=train, test=test, warnings=warnings, leaky_splits=None)


def unseen(images: Split, trained_on: Collection[bytes]) -> Split:
    kept = [one.digest not in trained_on for one in images.facts()]
    return images[torch.tensor(kept, dtype=torch.bool)]
