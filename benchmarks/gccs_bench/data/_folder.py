"""Image files as a data set, streamed from disk."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from gccs_plugin.preprocessing.steps import Size

from ..experiment import FileFormat
from ._dataset import Dataset, Split
from ._images import ImageFiles
from ._label_files import Listing
from ._listing import read_layout
from ._test_images import with_unseen_test_images


def read_folder(root: Path, image_size: Size | None, choices: FileFormat) -> Dataset:
    """`root` may also be a file that lists the images."""
    layout = read_layout(root, choices.label_column)
    training = layout.whole or layout.train
    if training is None:
        raise ValueError(f"{root} has a test split, but no train split.")
    if unseen := sorted((layout.test or {}).keys() - training.keys()):
        raise ValueError(f"The test images in {root} have a class {unseen[0]!r} that train lacks.")

    names = in_order(training)
    everything = labelled([training, layout.test or {}], names, choices)
    assert isinstance(everything.images, ImageFiles)
    files = everything.images.inspected(image_size)
    everything, boundary = replace(everything, images=files), sum(map(len, training.values()))
    data = Dataset(
        root.resolve().name,
        everything[:boundary],
        everything[boundary:],
        names,
        tuple(layout.warnings),
        on_disk=True,
        unsplit_folder=None if layout.test else root,
        notes=tuple(files.notes(everything.positions)),
        choices=choices,
    )
    return with_unseen_test_images(data)


def is_number(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


def in_order(names: Iterable[str]) -> tuple[str, ...]:
    """Numbers go by their value. Other names go as text, as in torchvision."""
    ordered = sorted(names)
    return tuple(sorted(ordered, key=int) if all(map(is_number, ordered)) else ordered)


def labelled(listings: Sequence[Listing], names: Sequence[str], choices: FileFormat) -> Split:
    indices = {name: index for index, name in enumerate(names)}
    classes = [(name, listing[name]) for listing in listings for name in listing]
    paths = [path for _, files in classes for path in files]
    labels = [indices[name] for name, files in classes for _ in files]
    return Split.whole(ImageFiles(paths, choices), torch.tensor(labels, dtype=torch.long))
