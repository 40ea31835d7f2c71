"""Reading a user's own torch data sets, which `--dataset module:function` names."""

import hashlib
import inspect
import random
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from gccs_adapters.guard import seeded
from gccs_plugin._support.files import MAX_CLASSES, check_image_shape
from gccs_plugin._support.preprocessing import Size

from ..options.sections import FileFormat
from ..options.user_code import import_object, source_digest
from ..rendering.progress import track
from .dataset import (
    TEST,
    TRAIN,
    VALIDATION,
    DataSplits,
    Facts,
    Shape,
    Split,
    image_digest,
    lossless_facts,
)
from .duplicates import sketch
from .unseen import MOST_COMPARED

_ROUNDING = 1e-3  # Resizing floats can leave values just outside [0, 1].
_PROBES = 64  # Items are read again this often to detect random transforms. More would be slower.


@contextmanager
def in_draw(draw: int) -> Iterator[None]:
    """Seed the global generators, from which a user's code draws, and restore them afterwards."""
    with seeded(draw):
        _seed(draw)
        yield


def _seed(*numbers: int) -> None:
    python_seed, numpy_seed, torch_seed = np.random.SeedSequence(numbers).generate_state(3).tolist()
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)


@dataclass(frozen=True)
class TorchImages:
    """Reads the images of a torch data set.

    Each image depends only on its index and on `draw`, which seeds the random transforms.
    """

    items: Any
    name: str  # Such as my_module:my_data()["test"].
    shape: Shape = (3, 1, 1)  # `read` returns images of this shape.
    content: str = ""  # A digest of all the images.
    is_random: bool = False
    _facts: list[Facts] = field(default_factory=list)
    _sketches: list[bytes] = field(default_factory=list)

    def read(self, positions: Tensor, draw: int = 0) -> Tensor:
        """Read these items. Training passes a new `draw` each epoch, and all else passes 0."""
        with in_draw(draw):
            images = [self._item(index, draw)[0] for index in positions.tolist()]
        for index, image in zip(positions.tolist(), images, strict=True):
            self._check_size(index, image)
        return torch.stack([image.expand(self.shape) for image in images])

    def digest(self) -> str:
        return self.content

    def facts(self, positions: Tensor) -> list[Facts]:
        return [self._facts[index] for index in positions.tolist()]

    def sketches(self, positions: Tensor) -> list[bytes]:
        return [self._sketches[index] for index in positions.tolist()]

    def stored_pixels(self, index: int) -> np.ndarray:
        return _in_bytes(self.read(torch.tensor([index]))[0])

    def sizes(self, positions: Tensor) -> Counter[Size]:
        return Counter({self.shape[1:]: len(positions)})

    def channels(self, positions: Tensor) -> int:
        return self.shape[0]

    def with_shape(self, shape: Shape) -> "TorchImages":
        """Return the images in this shape. Grey may be repeated as colour; nothing is resized."""
        if shape != self.shape and self.shape != (1, *shape[1:]):
            raise ValueError(
                f"{self.name} has {self.shape} images, which are taken as they come, so it cannot "
                f"be read at {shape}. Set the size in its transform, and not with --image-size."
            )
        return replace(self, shape=shape)

    @classmethod
    def inspected(cls, items: Any, name: str, code: str | None) -> Split:
        """Read each item once, so that a bad one is named before any work.

        `code` is a digest of the user's files, which tells random transforms apart.
        """
        images, content, labels = cls(items, name), hashlib.sha256(), []
        with in_draw(0):
            channels, height, width = images._item(0, 0)[0].shape
            check_image_shape((channels, height, width), name)
            images = replace(images, shape=(channels, height, width))
            for index in track(range(len(items)), f"Checking {name}"):
                image, label = images._item(index, 0)
                images._check_size(index, image)
                labels.append(label)
                content.update(image.contiguous().numpy().data)
                pixels = _in_bytes(image)
                low, high = float(image.min()), float(image.max())
                facts = lossless_facts(pixels, image.permute(1, 2, 0).numpy())
                images._facts.append(facts._replace(low=low, high=high))
                images._sketches.append(sketch(pixels))
        if is_random := images._varies():
            content.update(str(code).encode())
        images = replace(images, content=content.hexdigest(), is_random=is_random)
        return Split.whole(images, torch.tensor(labels))

    def _varies(self) -> bool:
        """Return whether another draw gives other pixels, and raise if the same draw does."""
        count = len(self.items)
        varies = False
        with in_draw(0):
            for step in range(_PROBES):
                index = step * count // _PROBES
                again, other = (
                    image_digest(_in_bytes(self._item(index, draw)[0])) for draw in (0, step + 1)
                )
                if again != self._facts[index].digest:
                    raise ValueError(
                        f"Item {index} of {self.name} changes though the generators of torch, "
                        "NumPy and random are seeded, so no run could be repeated or resumed. Let "
                        "its transforms draw from those, and not from a generator of their own."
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


def _in_bytes(image: Tensor) -> np.ndarray:
    pixels = (image * 255).round().byte().permute(1, 2, 0).numpy()
    return np.broadcast_to(pixels, (*pixels.shape[:2], 3))


_KEYS = (TRAIN, TEST, VALIDATION)
# This stands for the function's name where data sets were passed as they are.
_IN_MEMORY = "your data"
_WANTED = 'It must return {"train": ..., "test": ...} of torch data sets; "validation" is optional.'


def names_function(source: str) -> bool:
    """Return whether `source` is a `module:function`, which an existing path never is."""
    return re.fullmatch(r"[\w.]+:\w+", source) is not None and not Path(source).exists()


def read_for_audit(reference: str, choices: FileFormat) -> DataSplits:
    """Read the test images, and the training images only to find their duplicates among those."""
    sets = _call(reference, [TEST])
    sets.pop(VALIDATION, None)
    if not isinstance(sets.get(TRAIN), Sized) or len(sets[TRAIN]) <= MOST_COMPARED:
        return _as_dataset(reference, sets, choices)
    note = f"The {len(sets.pop(TRAIN)):,} training images are too many to look for copies of."
    return _as_dataset(reference, sets, choices, note)


def read_for_training(reference: str, choices: FileFormat) -> DataSplits:
    """Call the user's function, and read its training, test and any validation images."""
    return from_torch_sets(_call(reference, [TRAIN, TEST]), choices, reference)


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


def read_training_images(reference: str, choices: FileFormat) -> DataSplits:
    """Return a data set whose only images are the function's training images."""
    return _as_dataset(reference, {TRAIN: _call(reference, [TRAIN])[TRAIN]}, choices)


def _call(reference: str, needed: Collection[str]) -> dict[str, Any]:
    """Call the user's function, and return its data sets, which must include the `needed` ones."""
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


def _as_dataset(
    reference: str, sets: dict[str, Any], choices: FileFormat, *notes: str
) -> DataSplits:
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
    return DataSplits(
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
