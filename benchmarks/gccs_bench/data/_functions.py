"""`--dataset module:function`: the user's own torch data sets."""

import inspect
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from ..experiment import FileFormat, import_object, source_digest
from ._dataset import Dataset, Split
from ._splits import TEST, TRAIN, VALIDATION
from ._torch_sets import TorchImages, in_draw
from ._unseen import MOST_COMPARED

_KEYS = (TRAIN, TEST, VALIDATION)
# This stands for the function's name where data sets were passed as they are.
_IN_MEMORY = "your data"
_WANTED = 'It must return {"train": ..., "test": ...} of torch data sets; "validation" is optional.'


def names_function(source: str) -> bool:
    """Return whether `source` is a `module:function`, which an existing path never is."""
    return re.fullmatch(r"[\w.]+:\w+", source) is not None and not Path(source).exists()


def read_for_audit(reference: str, choices: FileFormat) -> Dataset:
    """Read the test images, and the training images only to find their duplicates among those."""
    sets = _call(reference, [TEST])
    sets.pop(VALIDATION, None)
    if not isinstance(sets.get(TRAIN), Sized) or len(sets[TRAIN]) <= MOST_COMPARED:
        return _as_dataset(reference, sets, choices)
    note = f"The {len(sets.pop(TRAIN)):,} training images are too many to look for copies of."
    return _as_dataset(reference, sets, choices, note)


def read_for_training(reference: str, choices: FileFormat) -> Dataset:
    return from_torch_sets(_call(reference, [TRAIN, TEST]), choices, reference)


def from_torch_sets(
    sets: dict[str, Any], choices: FileFormat, reference: str = _IN_MEMORY
) -> Dataset:
    data = _as_dataset(reference, sets, choices)
    for kind, split in ((TEST, data.test), (VALIDATION, data.validation)):
        if split and split.shape != data.shape:
            raise ValueError(
                f'The "train" set of {reference} has {data.shape} images, and the "{kind}" set '
                f"has {split.shape}. Give them one shape in their transforms."
            )
    return data


def read_training_images(reference: str, choices: FileFormat) -> Dataset:
    """Return a data set whose only images are the function's training images."""
    return _as_dataset(reference, {TRAIN: _call(reference, [TRAIN])[TRAIN]}, choices)


def _call(reference: str, needed: Collection[str]) -> dict[str, Any]:
    with in_draw(0):  # So that a random_split is the same in every run and process.
        function = import_object(reference)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{reference} must be a function with no arguments. {_WANTED}") from error
    try:
        with in_draw(0):
            returned = function()
    except Exception as error:  # The user's own code may raise anything.
        raise ValueError(f"{reference} failed: {type(error).__name__}: {error}") from error
    if not isinstance(returned, Mapping):
        raise ValueError(f"{reference} returned a {type(returned).__name__}. {_WANTED}")
    if unknown := [key for key in returned if key not in _KEYS]:
        raise ValueError(f"{reference} returned the unknown key {unknown[0]!r}. {_WANTED}")
    sets = {key: returned[key] for key in _KEYS if returned.get(key) is not None}
    if missing := [key for key in needed if key not in sets]:
        raise ValueError(f'{reference} returned no "{missing[0]}". {_WANTED}')
    return sets


def _check_kind(items: Any, name: str) -> None:
    if isinstance(items, DataLoader):
        raise ValueError(f"{name} is a DataLoader. Return its .dataset.")
    is_indexed = hasattr(items, "__getitem__") and hasattr(items, "__len__")
    is_pair = isinstance(items, tuple) and all(hasattr(part, "shape") for part in items)
    if is_pair or not is_indexed or isinstance(items, IterableDataset | Tensor | str | Mapping):
        raise ValueError(
            f"{name} is a {type(items).__name__}. It must be a data set with a length, whose "
            "items are (image, label), such as an ImageFolder or a TensorDataset(images, labels)."
        )
    if not len(items):
        raise ValueError(f"{name} is empty.")


def _as_dataset(reference: str, sets: dict[str, Any], choices: FileFormat, *notes: str) -> Dataset:
    for key, items in sets.items():
        _check_kind(items, _name(reference, key))
    names = _stated_classes(reference, sets)
    code = None if reference == _IN_MEMORY else source_digest(reference)
    splits = {
        key: TorchImages.inspected(items, _name(reference, key), code)
        for key, items in sets.items()
    }
    for key, split in splits.items():
        if names and (highest := int(split.labels.max())) >= len(names):
            raise ValueError(
                f"{_name(reference, key)} has the label {highest}, but .classes names only "
                f"{len(names)}. Labels are indices into it, from 0."
            )
    count = 1 + max(int(split.labels.max()) for split in splits.values())
    empty = next(iter(splits.values()))[:0]
    return Dataset(
        reference,
        splits.get(TRAIN, empty),
        splits.get(TEST, empty),
        names or tuple(map(str, range(count))),
        validation=splits.get(VALIDATION),
        notes=(*notes, *_notes_on_randomness(splits)),
        choices=choices,
        stated_splits=frozenset(splits) - {VALIDATION},
    )


def _name(reference: str, key: str) -> str:
    return f"the {key} set" if reference == _IN_MEMORY else f'{reference}()["{key}"]'


def _stated_classes(reference: str, sets: dict[str, Any]) -> tuple[str, ...]:
    """Return the names in `.classes`, in the user's order, or none if no data set has any."""
    found = list(dict.fromkeys(names for items in sets.values() for names in _classes_in(items)))
    if len(found) > 1:
        raise ValueError(
            f"The data sets of {reference} have different .classes, {list(found[0][:12])} and "
            f"{list(found[1][:12])}, so one label would mean two things. Give all the same."
        )
    names = found[0] if found else ()
    counts = Counter(names)
    return tuple(
        name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)
    )


def _classes_in(items: Any) -> Iterator[tuple[str, ...]]:
    classes = getattr(items, "classes", None)
    if hasattr(classes, "tolist"):
        classes = classes.tolist()  # type: ignore[union-attr]
    if isinstance(classes, list | tuple | range) and classes:
        # torchvision's ImageNet has a tuple of synonyms for each class.
        yield tuple(str(name[0] if isinstance(name, tuple) else name) for name in classes)
    elif isinstance(items, Subset):
        yield from _classes_in(items.dataset)
    elif isinstance(items, ConcatDataset):
        for part in items.datasets:
            yield from _classes_in(part)


def _notes_on_randomness(splits: dict[str, Split]) -> Iterator[str]:
    for key, split in splits.items():
        assert isinstance(split.images, TorchImages)
        if split.images.is_random and key == TRAIN:
            yield "The training transforms are random, which can hide copies of training images."
        elif split.images.is_random:
            yield f"The {key} transforms are random, and one fixed draw of them is used."
