"""Image folders, one subfolder for each class, streamed from disk."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ._dataset import Dataset, Split
from ._flaws import flaws
from ._images import ImageFiles, Size
from ._listing import Listing, read_layout

TEST_SHARE = 0.2


def read_folder(root: Path, image_size: Size | None) -> Dataset:
    layout = read_layout(root)
    training = layout.whole or layout.train
    if training is None:
        raise ValueError(f"{root} has a test split, but no train split.")
    if unseen := sorted((layout.test or {}).keys() - training.keys()):
        raise ValueError(f"The test images in {root} have a class {unseen[0]!r} that train lacks.")

    names = in_order(training)
    everything = labelled([training, layout.test or {}], names)
    assert isinstance(everything.images, ImageFiles)
    everything = replace(everything, images=everything.images.inspected(image_size))
    if layout.test is None:
        train, test = everything.hold_out(TEST_SHARE)
    else:
        boundary = sum(map(len, training.values()))
        train, test = everything[:boundary], everything[boundary:]
    warnings = (*layout.warnings, *flaws(test, train))
    unsplit = None if layout.test else root
    return Dataset(root.resolve().name, train, test, names, warnings, True, unsplit)


def is_number(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers go by their value. Other names go as text, as in torchvision."""
    ordered = sorted(names)
    return tuple(sorted(ordered, key=int) if all(map(is_number, ordered)) else ordered)


def labelled(listings: Sequence[Listing], names: Sequence[str]) -> Split:
    indices = {name: index for index, name in enumerate(names)}
    paths = [path for listing in listings for files in listing.values() for path in files]
    labels = [indices[name] for listing in listings for name in listing for _ in listing[name]]
    return Split.whole(ImageFiles(paths), torch.tensor(labels, dtype=torch.long))
