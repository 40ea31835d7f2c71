"""Reading a user's own torch data sets, which `--dataset module:function` names."""

import copy
import hashlib
import inspect
import random
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from gccs_adapters.guard import seeded
from gccs_plugin._support.files import MAX_CLASSES, check_image_shape

from ..options.sections import FileFormat
from ..options.user_code import import_object, source_digest
from ..rendering.progress import track
from .dataset import (
    TEST,
    TRAIN,
    VALIDATION,
    DataSplits,
    LosslessImages,
    Shape,
    Split,
    lossless_facts,
    rgb_bytes,
)
from .duplicates import sketch
from .unseen import MOST_COMPARED

_ROUNDING = 1e-3  # Resizing floats can leave values just outside [0, 1].
_PROBES = 64  # Items are read again this often to detect random transforms. More would be slower.


def _seed(*numbers: int) -> None:
    """Seed the global generators, from which a user's code draws. Call it within `seeded`."""
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(numbers).generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)


class TorchImages(LosslessImages):
    """Reads the images of a torch data set.

    Each image depends only on its index and on `draw`, which seeds the random transforms.
    """

    def __init__(self, items: Any, name: str, code: str | None) -> None:
        """Read each item once, so that a bad one is named before any work.

        `name` is such as `my_module:my_data()["test"]`. `code` is a digest of the user's files,
        which tells random transforms apart.
        """
        self.items, self.name = items, name
        self.labels: list[int] = []
        content = hashlib.sha256()
        with seeded(0):
            super().__init__(self._item(0, 0)[0].shape)
            check_image_shape(self.shape, name)
            for index in track(range(len(items)), f"Checking {name}"):
                image, label = self._item(index, 0)
                self._check_size(index, image)
                self.labels.append(label)
                content.update(image.contiguous().numpy().data)
                self._facts[index] = lossless_facts(_channels_last(image))
                self._sketches[index] = sketch(rgb_bytes(_channels_last(image)))
            self.is_random = self._varies()
        if self.is_random:
            content.update(str(code).encode())
        self._digest = content.hexdigest()

    def read(self, positions: Tensor, draw: int = 0) -> Tensor:
        """Read these items. Training passes a new `draw` each epoch, and all else passes 0."""
        with seeded(draw):
            images = [self._item(index, draw)[0] for index in positions.tolist()]
        for index, image in zip(positions.tolist(), images, strict=True):
            self._check_size(index, image)
        return torch.stack([image.expand(self.shape) for image in images])

    def digest(self) -> str:
        return self._digest

    def values(self, position: int) -> np.ndarray:
        return _channels_last(self.read(torch.tensor([position]))[0])

    def with_shape(self, shape: Shape) -> "TorchImages":
        """Return the images in this shape. Grey may be repeated as colour; nothing is resized."""
        if shape != self.shape and self.shape != (1, *shape[1:]):
            raise ValueError(
                f"{self.name} has {self.shape} images, which are taken as they come, so it cannot "
                f"be read at {shape}. Set the size in its transform, and not with --image-size."
            )
        images = copy.copy(self)
        images.shape = shape
        return images

    def _varies(self) -> bool:
        """Return whether another draw gives other pixels, and raise if the same draw does."""
        varies = False
        for step in range(_PROBES):
            index = step * len(self.items) // _PROBES
            images = (self._item(index, draw)[0] for draw in (0, step + 1))
            again, other = (lossless_facts(_channels_last(image)).digest for image in images)
            if again != self._facts[index].digest:
                raise ValueError(
                    f"Item {index} of {self.name} changes though the generators of torch, NumPy "
                    "and random are seeded, so no run could be repeated or resumed. Let its "
                    "transforms draw from those, and not from a generator of their own."
                )
            varies |= other != again
        return varies

    def _item(self, index: int, draw: int) -> tuple[Tensor, int]:
        _seed(draw, index)
        where = f"Item {index} of {self.name}"
        try:
            item = self.items[index]
        except Exception as error:  # The user's own code may raise anything.
            raise ValueError(f"{where} cannot be read: {type(error).__name__}: {error}") from error
        if not isinstance(item, tuple | list) or len(item) != 2:
            count = f" of {len(item)}" if isinstance(item, tuple | list) else ""
            raise ValueError(
                f"{where} is a {type(item).__name__}{count}. It must be a pair, (image, label)."
            )
        return _checked_image(item[0], where), _checked_label(item[1], where)

    def _check_size(self, index: int, image: Tensor) -> None:
        if image.shape[1:] != self.shape[1:] or len(image) > self.shape[0]:
            raise ValueError(
                f"Item {index} of {self.name} has the shape {tuple(image.shape)}, and the first "
                f"has {self.shape}. All need one size: add Resize((height, width)) or a crop to "
                "its transform, and convert all to RGB or all to grey."
            )


def _checked_image(image: object, where: str) -> Tensor:
    if isinstance(image, np.ndarray) and image.dtype.kind == "f":
        image = torch.from_numpy(image.astype(np.float32))
    if not isinstance(image, Tensor):
        kind = f"{type(image).__module__}.{type(image).__name__}"
        raise ValueError(
            f"{where} has a {kind} as its image, and not a tensor of floats. End its transform "
            "with ToTensor()."
        )
    if image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        raise ValueError(
            f"{where} has an image of shape {tuple(image.shape)}. It must be channels × height × "
            "width, with 1 or 3 channels first."
        )
    if not image.is_floating_point():
        raise ValueError(
            f"{where} has pixels of type {image.dtype}. They must be floats in [0, 1], as "
            "ToTensor() gives them."
        )
    pixels = image.detach().as_subclass(Tensor).to("cpu", torch.float32)
    if not pixels.isfinite().all():
        raise ValueError(f"{where} has pixels that are not finite.")
    low, high = float(pixels.min()), float(pixels.max())
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise ValueError(
            f"{where} has pixels from {low:.3g} to {high:.3g}, and budgets need them in [0, 1]. "
            "If they are normalised, take Normalize out of its transform; for given weights, pass "
            "--mean and --std instead. Divide bytes by 255, and clamp what resizing overshoots."
        )
    return pixels.clamp(0, 1)


def _checked_label(label: object, where: str) -> int:
    if isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    if not isinstance(label, int | float) or not 0 <= label < MAX_CLASSES or label != int(label):
        shown = " ".join(repr(label).split())[:60]
        raise ValueError(
            f"{where} has the label {shown}. A label must be its class's index: one whole number "
            f"from 0 to {MAX_CLASSES - 1:,}."
        )
    return int(label)


def _channels_last(image: Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).numpy()


_KEYS = (TRAIN, TEST, VALIDATION)
# This stands for the function's name where data sets were passed as they are.
_IN_MEMORY = "your data"
_WANTED = 'It must return {"train": ..., "test": ...} of torch data sets; "validation" is optional.'
_RANDOM_TRAINING = "The training transforms are random, which can hide copies of training images."
_RANDOM_OTHER = "The {} transforms are random, and one fixed draw of them is used."


def names_function(source: str) -> bool:
    """Return whether `source` is a `module:function`, which an existing path never is."""
    return re.fullmatch(r"[\w.]+:\w+", source) is not None and not Path(source).exists()


def read_for_audit(reference: str, choices: FileFormat) -> DataSplits:
    """Read the test images, and the training images only to find their duplicates among those."""
    sets = call_function(reference, [TEST])
    sets.pop(VALIDATION, None)
    if not isinstance(sets.get(TRAIN), Sized) or len(sets[TRAIN]) <= MOST_COMPARED:
        return _as_dataset(reference, sets, choices)
    note = f"The {len(sets.pop(TRAIN)):,} training images are too many to look for copies of."
    return _as_dataset(reference, sets, choices, note)


def from_torch_sets(
    sets: dict[str, Any], choices: FileFormat, reference: str = _IN_MEMORY
) -> DataSplits:
    """Build a data set from torch data sets, whose images must all have one shape."""
    data = _as_dataset(reference, sets, choices)
    for kind, split in ((TEST, data.test), (VALIDATION, data.validation)):
        if split and split.shape != data.shape:
            raise ValueError(
                f'The "train" set of {reference} has {data.shape} images, and the "{kind}" set '
                f"has {split.shape}. Give them one shape in their transforms."
            )
    return data


def call_function(reference: str, needed: Collection[str]) -> dict[str, Any]:
    """Call the user's function, and return its data sets, which must include the `needed` ones."""
    with seeded(0):
        _seed(0)  # So that a random_split is the same in every run and process.
        function = import_object(reference)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{reference} must be a function with no arguments. {_WANTED}") from error
    try:
        with seeded(0):
            _seed(0)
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


def _as_dataset(
    reference: str, sets: dict[str, Any], choices: FileFormat, *notes: str
) -> DataSplits:
    for key, items in sets.items():
        _check_kind(items, _name(reference, key))
    names = _stated_classes(reference, sets)
    code = None if reference == _IN_MEMORY else source_digest(reference)
    splits, random_notes = {}, []
    for key, items in sets.items():
        images = TorchImages(items, _name(reference, key), code)
        if names and (highest := max(images.labels)) >= len(names):
            raise ValueError(
                f"{images.name} has the label {highest}, but .classes names only {len(names)}. "
                "Labels are indices into it, from 0."
            )
        splits[key] = Split.whole(images, torch.tensor(images.labels))
        if images.is_random:
            random_notes.append(_RANDOM_TRAINING if key == TRAIN else _RANDOM_OTHER.format(key))
    count = 1 + max(int(split.labels.max()) for split in splits.values())
    empty = next(iter(splits.values()))[:0]
    return DataSplits(
        reference,
        splits.get(TRAIN, empty),
        splits.get(TEST, empty),
        names or tuple(map(str, range(count))),
        validation=splits.get(VALIDATION),
        notes=(*notes, *random_notes),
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
