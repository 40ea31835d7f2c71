"""Validation images that no run trains on: the user's own, or some that are set aside."""

from dataclasses import replace
from pathlib import Path

from gccs_plugin.arguments.checks import suggest
from gccs_plugin.preprocessing.steps import Resizing

from ._dataset import Dataset
from ._flaws import shared_images
from ._images import ImageFiles
from ._test_set import load_test_set


def with_held_out(data: Dataset, count: int) -> Dataset:
    if count >= len(data.train):
        raise ValueError(
            f"--hold-out {count} leaves none of {data.name}'s {len(data.train):,} training images."
        )
    train, held = data.train.hold_out(count / len(data.train))
    return replace(data, train=train, validation=held)


def with_validation_set(data: Dataset, path: Path) -> Dataset:
    """Classes are matched by name. Test images among them would turn tuning into cheating."""
    if not path.expanduser().exists():
        raise ValueError(f"--validation-set {path} is not a file or a folder.")
    given = load_test_set(str(path.expanduser().absolute()), Path(), data.choices)
    if given.train is not None or given.is_training_split:
        raise ValueError(
            f"--validation-set {path} has training images too. Name only the validation images."
        )
    known = set(data.class_names)
    if unknown := [name for name in given.class_names if name not in known]:
        raise ValueError(
            f"--validation-set {path} has a class {unknown[0]!r} that {data.name} lacks. "
            f"{suggest(unknown[0], data.class_names)}"
        )
    images = given.split
    if isinstance(images.images, ImageFiles):
        images = replace(images, images=images.images.inspected(data.shape[1:]))
    images = given.fitted(images, data.shape[0], Resizing(data.shape[1:]))
    images = images.renumbered(given.class_names, data.class_names)
    for name, other in (("test", data.test), ("training", data.train)):
        if count := shared_images(images, other.digests()):
            raise ValueError(
                f"{count:,} of the {len(images):,} images in --validation-set {path} are {name} "
                f"images of {data.name}. Remove them."
            )
    return replace(data, validation=images, warnings=(*data.warnings, *given.warnings))
