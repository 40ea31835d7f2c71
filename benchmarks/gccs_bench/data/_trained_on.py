"""`--trained-on`: the images that a user says their model has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ._built_in import BUILT_IN, built_in
from ._dataset import Dataset, Split
from ._files import Walk, subfolders
from ._functions import names_function, read_training_images
from ._image_record import ImageRecord, digests_of, has_digest_in, unrecognisable
from ._images import ImageFiles
from ._opening import read_path
from ._splits import TRAIN, comparable_labels, split_kind


def without_trained_on(data: Dataset, source: str | None, data_dir: Path) -> Dataset:
    """Return the data without the test images that show a picture of `source`."""
    if source is None:
        return data
    stated = TrainedOn.read(source, data, data_dir)
    if stated.is_blind_to(data):
        raise ValueError(
            f"{unrecognisable(f'By --trained-on {source}, the model', data)} Put images that it "
            "has not seen in a folder named test, or name the folder of its training files instead."
        )
    if (seen := stated.has_seen(data.test, data)).all():
        raise ValueError(
            f"Every test image of {data.name} is among those of --trained-on {source}. Name "
            "images that the model has not seen as --dataset."
        )
    note = f"Left out {int(seen.sum()):,} test images that are among those of --trained-on."
    return replace(data, test=data.test[~seen], notes=(*data.notes, note), has_stated_training=True)


@dataclass(frozen=True)
class TrainedOn:
    """Answers as an `ImageRecord` does, but from the training images' own pixels."""

    images: Split
    class_names: Sequence[str]

    @classmethod
    def read(cls, source: str, data: Dataset, data_dir: Path) -> "TrainedOn":
        path = Path(source).expanduser()
        if source in BUILT_IN:
            given = built_in(source, data_dir)
        elif names_function(source):
            given = read_training_images(source, data.choices)
        elif not path.exists():
            raise ValueError(f"--trained-on {source} is not a file, a folder or a built-in name.")
        else:
            try:
                given = read_path(path, None, data.choices, "audit", data.class_names)
            except ValueError as error:
                if not path.is_dir() or not (paths := _unlabelled_files(path)):
                    raise ValueError(f"--trained-on {source}: {error}") from error
                files = ImageFiles(paths, data.choices)
                return cls(Split.whole(files, torch.zeros(len(paths))), [""])
        return cls(given.train or given.test, given.class_names)

    def has_seen(self, images: Split, data: Dataset) -> Tensor:
        """Return whether each of these images of `data` is one of the training images."""
        theirs, ours = self._labelled_alike(images, data)
        return _is_among(theirs, ours)

    def is_blind_to(self, data: Dataset) -> bool:
        """Return whether training images could pass as unseen test images of `data`."""
        if not ImageRecord.of(self.images[:1]).needs_proof(data):
            return False
        is_found = torch.zeros(len(self.images), dtype=torch.bool)
        for split in data.splits:
            theirs, ours = self._labelled_alike(split, data)
            is_found |= _is_among(ours, theirs)
        return not is_found.all()

    def _labelled_alike(self, images: Split, data: Dataset) -> tuple[Split, Split]:
        """Return `images` and the training images, with labels that can be compared."""
        if not comparable_labels(data.class_names, self.class_names):
            return _unlabelled(images), _unlabelled(self.images)
        names = list(dict.fromkeys([*data.class_names, *self.class_names]))
        return images, self.images.renumbered(self.class_names, names)


def _is_among(images: Split, others: Split) -> Tensor:
    """A model has seen an image's very pixels, whatever label it had for them."""
    return has_digest_in(images, digests_of([others])) | images.has_duplicate_in(others)


def _unlabelled(images: Split) -> Split:
    return replace(images, labels=torch.zeros_like(images.labels))


def _unlabelled_files(root: Path) -> list[Path]:
    """Return the image files of a folder's training split, or all of them if it has none."""
    training = [folder for folder in subfolders(root) if split_kind(folder.name) == TRAIN]
    return [file for top in training or [root] for file in Walk(top).images(top)]
