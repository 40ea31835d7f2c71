"""`--trained-on`: the images that a user says their model has seen."""

from dataclasses import replace
from pathlib import Path

import torch

from ._built_in import BUILT_IN, built_in
from ._dataset import Dataset, Split
from ._files import Walk, subfolders
from ._functions import names_function, read_training_images
from ._images import ImageFiles
from ._opening import read_path
from ._splits import TRAIN, split_kind


def without_trained_on(data: Dataset, source: str | None, data_dir: Path) -> Dataset:
    """Without the test images that show a picture of `source`."""
    if source is None:
        return data
    seen = data.test.has_twin_in(training_images(source, data, data_dir))
    if seen.all():
        raise ValueError(
            f"Every test image of {data.name} is among those of --trained-on {source}. Name "
            "images that the model has not seen as --dataset."
        )
    note = f"Left out {int(seen.sum()):,} test images that are among those of --trained-on."
    return replace(data, test=data.test[~seen], notes=(*data.notes, note), has_stated_training=True)


def training_images(source: str, data: Dataset, data_dir: Path) -> Split:
    """Those that `--trained-on` names."""
    path = Path(source).expanduser()
    if source in BUILT_IN:
        return built_in(source, data_dir).train
    if names_function(source):
        return read_training_images(source)
    if not path.exists():
        raise ValueError(f"--trained-on {source} is not a file, a folder or a built-in name.")
    try:
        labelled = read_path(path, None, data.choices, "audit")
    except ValueError as error:
        if not path.is_dir() or not (files := _image_files(path)):
            raise ValueError(f"--trained-on {source}: {error}") from error
        return Split.whole(ImageFiles(files, data.choices), torch.zeros(len(files)))
    return labelled.train or labelled.test


def _image_files(root: Path) -> list[Path]:
    """Of a folder with no labels: those of its training split, or else all."""
    training = [folder for folder in subfolders(root) if split_kind(folder.name) == TRAIN]
    return [file for top in training or [root] for file in Walk(top).images(top)]
