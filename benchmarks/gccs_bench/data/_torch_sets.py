"""A user's torch data set, with its own transforms, read an item at a time."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.preprocessing.steps import Size
from gccs_plugin.storage.limits import MAX_CLASSES, check_image_shape

from ..rendering import track
from ._dataset import Facts, Shape, Split, image_digest, lossless_facts
from ._sketches import sketch

_ROUNDING = 1e-3  # Resizing floats can leave values just outside [0, 1].
_PROBES = 64


@contextmanager
def in_draw(draw: int) -> Iterator[None]:
    """Seed the global generators, from which a user's code draws, and restore them afterwards."""
    with seeded(draw):
        _seed(draw)
        yield


def _seed(*numbers: int) -> None:
    python, numpy, ours = np.random.SeedSequence(numbers).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(ours)


@dataclass(frozen=True)
class TorchImages:
    """The images of a torch data set. Each depends only on its index and the random draw."""

    items: Any
    name: str  # Such as my_module:my_data()["test"].
    shape: Shape = (3, 1, 1)  # Of what `read` gives.
    content: str = ""
    is_random: bool = False
    _facts: list[Facts] = field(default_factory=list)
    _sketches: list[bytes] = field(default_factory=list)

    def read(self, positions: Tensor, draw: int = 0) -> Tensor:
        """Read these items. Training takes a new draw for each epoch, and all else sees draw 0."""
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
