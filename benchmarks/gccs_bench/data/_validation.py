"""Validation images that no run trains on: the user's own, or some that are set aside."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gccs_plugin.arguments.checks import suggest
from gccs_plugin.preprocessing.steps import Resizing

from ..experiment import FileFormat
from ._dataset import Dataset, Split
from ._flaws import shared_images
from ._images import ImageFiles
from ._test_set import TestSet, load_test_set


def with_held_out(data: Dataset, count: int) -> Dataset:
    if count >= len(data.train):
        raise ValueError(
            f"--hold-out {count} leaves none of {data.name}'s {len(data.train):,} training images."
        )
    train, held = data.train.hold_out(count / len(data.train))
    return replace(data, train=train, validation=held)


def with_validation_set(data: Dataset, path: Path) -> Dataset:
    others = {"test": data.test, "training": data.train}
    given = load_validation_set(path, data.choices, data.name, data.class_names, others)
    images = given.split
    if isinstance(images.images, ImageFiles):
        images = replace(images, images=images.images.inspected(data.shape[1:]))
    images = given.fitted(images, data.shape[0], Resizing(data.shape[1:]))
    return replace(data, validation=images, warnings=(*data.warnings, *given.warnings))


def load_validation_set(
    path: Path,
    choices: FileFormat,
    data_name: str,
    class_names: tuple[str, ...],
    others: Mapping[str, Split],
) -> TestSet:
    """Classes are matched by name. Test images among them would turn tuning into cheating."""
    if not path.expanduser().exists():
        raise ValueError(f"--validation-set {path} is not a file or a folder.")
    given = load_test_set(str(path.expanduser().absolute()), Path(), choices)
    if given.train is not None or given.is_training_split:
        raise ValueError(
            f"--validation-set {path} has training images too. Name only the validation images."
        )
    known = set(class_names)
    if unknown := [name for name in given.class_names if name not in known]:
        raise ValueError(
            f"--validation-set {path} has a class {unknown[0]!r} that {data_name} lacks. "
            f"{suggest(unknown[0], class_names)}"
        )
    images = given.split.renumbered(given.class_names, class_names)
    for name, other in others.items():
        if count := shared_images(images, other.digests()):
            raise ValueError(
                f"{count:,} of the {len(images):,} images in --validation-set {path} are {name} "
                f"images of {data_name}. Remove them."
            )
    return replace(given, split=images, class_names=class_names)
