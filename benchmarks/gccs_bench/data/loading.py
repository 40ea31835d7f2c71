"""Opening data for any command. `load_dataset` is the one way in."""

import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gccs_plugin._support.checks import suggest
from gccs_plugin._support.preprocessing import Resizing

from ..options.sections import FileFormat, Validation
from ..options.values import Size
from ..storage.records import public_path
from .arrays import channels_first, read_arrays
from .dataset import TEST, TRAIN, DataSplits, ImagesInMemory, ResizedArrays, Split, narrow_range
from .folders import names_image_files, read_image_files
from .functions import TorchImages, call_function, from_torch_sets, names_function, read_for_audit
from .image_files import ImageFiles, resizing_note
from .image_record import ImageRecord, digests_of, has_digest_in, unrecognisable
from .listing import Walk, subfolders
from .names import class_counts, comparable_labels
from .split_names import split_kind
from .unseen import shared_images, with_readable_training_images, with_unseen_test_images

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *_TORCHVISION)

_DIGITS_TEST_SHARE = 0.25
_DOWNLOAD_TIMEOUT_SECONDS = 30


def _built_in(name: str, data_dir: Path) -> DataSplits:
    """Load a built-in data set, and download it to `data_dir` if necessary."""
    return _digits() if name == "digits" else _through_torchvision(name, data_dir.expanduser())


def _digits() -> DataSplits:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images / 16).float()[:, None]
    everything = Split.whole(
        ImagesInMemory(pixels), torch.from_numpy(digits.target), is_built_in=True
    )
    return DataSplits("digits", *everything.hold_out(_DIGITS_TEST_SHARE), tuple("0123456789"))


def _through_torchvision(name: str, data_dir: Path) -> DataSplits:
    from torchvision import datasets

    kind = getattr(datasets, _TORCHVISION[name])
    splits = []
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # torchvision would wait for ever.
    try:
        for part in ("train", "test"):
            which = {"split": part} if name == "svhn" else {"train": part == "train"}
            source = kind(str(data_dir), download=True, **which)
            pixels = torch.from_numpy(channels_first(name, np.asarray(source.data)))
            labels = torch.as_tensor(source.labels if name == "svhn" else source.targets)
            splits.append(Split.whole(ImagesInMemory(pixels), labels, is_built_in=True))
    except (OSError, RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"Cannot read {name} from {data_dir} or download it ({cause}). Point --data-dir at a "
            "copy in torchvision's layout, or use --dataset digits, which needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return DataSplits(name, splits[0], splits[1], tuple(getattr(source, "classes", "0123456789")))


# Training gives all images one size. In hardening and audits, the user's model decides the size.
Purpose = Literal["training", "hardening", "audit"]


def load_dataset(
    source: str,
    data_dir: Path = Path("data"),
    image_size: Size | None = None,
    choices: FileFormat | None = None,
    purpose: Purpose = "training",
    classes: Collection[str] = (),
) -> DataSplits:
    """Open a built-in data set, a `module:function`, a file or a folder.

    No test image of a user's data is also a training image. If the data has no test split, an
    audit takes all of it, and training and hardening hold out a fifth.

    Args:
        source: What the user gave as `--dataset`.
        data_dir: Where the built-in data sets are stored.
        image_size: The size at which training reads image files.
        choices: How the files are read.
        purpose: What the images are for, which decides the splits that they need.
        classes: Names that are real classes, even if they commonly mean "no label".
    """
    path, choices = Path(source).expanduser(), choices or FileFormat()
    if source in BUILT_IN:  # Its splits stay whole, so that figures compare with published ones.
        return _at_one_size(_built_in(source, data_dir), source, image_size)
    if names_function(source) and purpose == "audit":
        data = _counted_and_checked(read_for_audit(source, choices))
    elif names_function(source):
        sets = call_function(source, [TRAIN, TEST])
        data = _counted_and_checked(from_torch_sets(sets, choices, source))
    elif path.exists():
        data = _read_path(path, choices, classes, purpose)
    else:
        raise ValueError(
            f"The data set {source!r} is not a file, a folder, a built-in name or module:function. "
            f"{suggest(source, BUILT_IN)}"
        )

    if purpose == "training":
        _check_classes(data, source)
        data = _at_one_size(data, source, image_size)
    elif purpose == "audit":
        data = with_readable_training_images(data)
    data = with_unseen_test_images(data)
    if purpose == "training":
        flaws = (*narrow_range(data.test, "test"), *narrow_range(data.train, "training"))
        data = replace(data, warnings=(*data.warnings, *flaws))
    return data


def dataset_in_memory(sets: dict[str, Any]) -> DataSplits:
    """Open torch data sets, which are under the keys that a `module:function` would give them."""
    return with_unseen_test_images(_counted_and_checked(from_torch_sets(sets, FileFormat())))


def with_validation(
    data: DataSplits, options: Validation, purpose: Purpose = "training"
) -> DataSplits:
    """Add validation images, which no run trains on: the user's own, or some that are held out."""
    if data.validation and (options.hold_out or options.validation_set):
        raise ValueError(
            f"{data.name} has validation images of its own. Pass neither --validation-set nor "
            "--hold-out."
        )
    if count := options.hold_out:
        if count >= len(data.train):
            raise ValueError(
                f"--hold-out {count} leaves none of {data.name}'s {len(data.train):,} training "
                "images."
            )
        train, validation = data.train.hold_out(count / len(data.train))
        return replace(data, train=train, validation=validation)
    if options.validation_set is None:
        return data
    given = _validation_set(options.validation_set, data)
    images = given.test.renumbered(given.class_names, data.class_names)
    _check_apart(images, f"--validation-set {options.validation_set}", data)
    if purpose == "training":
        resizing = Resizing(data.shape[1:], "none")
        if isinstance(images.images, ImageFiles):
            files = images.images.inspected(data.shape[1:])
            images, resizing = replace(images, images=files), files.resizing
        images = read_as(images, data.shape[0], resizing, given.name)
    return replace(data, validation=images, warnings=(*data.warnings, *given.warnings))


def read_as(split: Split, channels: int, resizing: Resizing, name: str) -> Split:
    """Return the same images at another size, or with other channels. `name` is for errors."""
    shape = channels, *resizing.size
    if isinstance(split.images, TorchImages):
        return replace(split, images=split.images.with_shape(shape))
    if isinstance(split.images, ImageFiles):
        return replace(split, images=replace(split.images, bands=channels, resizing=resizing))
    assert isinstance(split.images, ImagesInMemory)
    if resizing.function or (resizing.mode != "none" and set(split.sizes()) != {resizing.size}):
        return replace(split, images=ResizedArrays(split.images, channels, resizing))
    if shape == (stored := split.stored_shape()):
        return split
    if stored != (1, *resizing.size):
        raise ValueError(
            f"{name} has {stored} images. Only image folders are resized, so it cannot be read at "
            f"{shape}."
        )
    x, y = split.tensors()
    return Split.whole(ImagesInMemory(x.expand(-1, *shape)), y)


def sources_of(split: Split, data: DataSplits) -> list[str] | list[int]:
    """Return each image's file, or its index in the arrays."""
    if data.path is None or not isinstance(split.images, ImageFiles):
        return split.positions.tolist()
    top = data.path if data.path.is_dir() else data.path.parent
    return [public_path(split.images.paths[position], top) for position in split.positions.tolist()]


def _read_path(
    path: Path, choices: FileFormat, classes: Collection[str], purpose: Purpose = "audit"
) -> DataSplits:
    """Read a file or a folder. With no splits, it is an audit's test set or else a training set."""
    if names_image_files(path):
        splits, names, notes, warnings = read_image_files(path, choices, classes)
    else:
        splits, names, notes, warnings = read_arrays(path, choices.bit_depth, classes)
    train, test = splits.get(TRAIN) or splits.get(None), splits.get(TEST)
    is_named_test = None in splits and split_kind(path.resolve().stem) == TEST
    if purpose == "audit" and test is None:
        train, test = None, train
    elif purpose != "audit" and (train is None or (is_named_test and purpose == "hardening")):
        raise ValueError(
            f"{path} has test images only, and no train split. Name data with training images."
        )
    empty = next(iter(splits.values()))[:0]
    data = DataSplits(
        path.resolve().name,
        train or empty,
        test or empty,
        names,
        tuple(warnings),
        notes=(*notes, *class_counts(splits, names)),
        choices=choices,
        path=path,
        stated_splits=frozenset(filter(None, splits)),
    )
    if purpose == "training" or not isinstance(files := empty.images, ImageFiles):
        return data
    # An audit checks only the files that it may attack.
    checked = data.test.positions if purpose == "audit" else torch.arange(len(files.paths))
    return _with_files(data, files.with_known_depth(checked))


def _check_classes(data: DataSplits, source: str) -> None:
    names = data.class_names
    if len(names) < 2:
        raise ValueError(f"{source} has one class, {names[0]!r}; a classifier needs two.")
    if unknown := sorted(set(data.test.labels.tolist()) - set(data.train.labels.tolist())):
        raise ValueError(
            f"The test images in {source} have a class {names[unknown[0]]!r} that train lacks."
        )


def _at_one_size(data: DataSplits, source: str, image_size: Size | None) -> DataSplits:
    """Decode image files and give them one size. Any other images must have that size already."""
    if isinstance(data.train.images, ImageFiles):
        files = data.train.images.inspected(image_size)
        everything, (height, width) = torch.arange(len(files.paths)), files.resizing.size
        sizes = files.sizes(everything)
        if set(sizes) != {(height, width)}:  # For checkpoints to record.
            data = replace(data, choices=data.choices.but(resize=files.resizing.mode))
        note = f"Images are read at {height}×{width}, {resizing_note(files.resizing, sizes)}."
        data = replace(data, notes=(*data.notes, note, *files.notes(everything)))
        return _with_files(data, files)
    if image_size:  # This raises unless the images already have that size.
        read_as(data.train, data.shape[0], Resizing(image_size, "none"), source)
    return data


def _with_files(data: DataSplits, files: ImageFiles) -> DataSplits:
    train, test = (replace(split, images=files) for split in (data.train, data.test))
    return replace(data, train=train, test=test)


def _counted_and_checked(data: DataSplits) -> DataSplits:
    """Note the size of each class, and check that the validation images are in no other split."""
    if data.validation:
        _check_apart(data.validation, 'its "validation" set', data)
    splits: dict[str | None, Split] = {TRAIN: data.train} if len(data.train) else {}
    counts = class_counts(splits | {TEST: data.test}, data.class_names)
    return replace(data, notes=(*data.notes, *counts))


def _check_apart(validation: Split, what: str, data: DataSplits) -> None:
    """Raise if the validation images overlap the training or the test images."""
    for name, other in (("test", data.test), ("training", data.train)):
        if count := shared_images(validation.has_duplicate_in(other)):
            raise ValueError(
                f"{count:,} of the {len(validation):,} images in {what} are {name} images of "
                f"{data.name}. Remove them."
            )


def _validation_set(path: Path, data: DataSplits) -> DataSplits:
    """Read `--validation-set`, whose classes must be among the data's by name."""
    if not path.expanduser().exists():
        raise ValueError(f"--validation-set {path} is not a file or a folder.")
    given = _read_path(path.expanduser().absolute(), data.choices, data.class_names)
    if TRAIN in given.stated_splits:
        raise ValueError(
            f"--validation-set {path} has training images too. Name only the validation images."
        )
    known = set(data.class_names)
    if unknown := [name for name in given.class_names if name not in known]:
        raise ValueError(
            f"--validation-set {path} has a class {unknown[0]!r} that {data.name} lacks. "
            f"{suggest(unknown[0], data.class_names)}"
        )
    return given


def without_trained_on(data: DataSplits, source: str | None, data_dir: Path) -> DataSplits:
    """Return the data without the test images that duplicate an image of `source`.

    `source` is the value of `--trained-on`.
    """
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
    """Finds the images of `--trained-on` in a data set.

    It answers the same questions as an `ImageRecord`, but from the images' own pixels.
    """

    images: Split
    class_names: Sequence[str]

    @classmethod
    def read(cls, source: str, data: DataSplits, data_dir: Path) -> "TrainedOn":
        """Read the training images that `source` names. A folder of them needs no labels."""
        path = Path(source).expanduser()
        if source in BUILT_IN:
            given = _built_in(source, data_dir)
        elif names_function(source):
            training = call_function(source, [TRAIN])[TRAIN]
            given = from_torch_sets({TRAIN: training}, data.choices, source)
        elif not path.exists():
            raise ValueError(f"--trained-on {source} is not a file, a folder or a built-in name.")
        else:
            try:
                given = _read_path(path, data.choices, data.class_names)
            except ValueError as error:
                if not path.is_dir() or not (paths := _unlabelled_files(path)):
                    raise ValueError(f"--trained-on {source}: {error}") from error
                files = ImageFiles(paths, data.choices)
                return cls(Split.whole(files, torch.zeros(len(paths))), [""])
        return cls(given.train or given.test, given.class_names)

    def has_seen(self, images: Split, data: DataSplits) -> Tensor:
        """Return whether each of these images of `data` is one of the training images."""
        queried, training = self._labelled_alike(images, data)
        return _is_among(queried, training)

    def is_blind_to(self, data: DataSplits) -> bool:
        """Return whether training images could pass as unseen test images of `data`."""
        if not ImageRecord.of(self.images[:1]).needs_proof(data):
            return False
        is_found = torch.zeros(len(self.images), dtype=torch.bool)
        for split in data.splits:
            queried, training = self._labelled_alike(split, data)
            is_found |= _is_among(training, queried)
        return not is_found.all()

    def _labelled_alike(self, images: Split, data: DataSplits) -> tuple[Split, Split]:
        """Return `images` and the training images, with labels that can be compared."""
        if not comparable_labels(data.class_names, self.class_names):
            return _unlabelled(images), _unlabelled(self.images)
        names = list(dict.fromkeys([*data.class_names, *self.class_names]))
        return images, self.images.renumbered(self.class_names, names)


def _is_among(images: Split, others: Split) -> Tensor:
    """Return whether each image has a duplicate among `others`.

    An exact copy counts whatever its label, since the model has seen those pixels.
    """
    return has_digest_in(images, digests_of([others])) | images.has_duplicate_in(others)


def _unlabelled(images: Split) -> Split:
    return replace(images, labels=torch.zeros_like(images.labels))


def _unlabelled_files(root: Path) -> list[Path]:
    """Return the image files of a folder's training split, or all of them if it has none."""
    training = [folder for folder in subfolders(root) if split_kind(folder.name) == TRAIN]
    return [file for top in training or [root] for file in Walk(top).images(top)]
