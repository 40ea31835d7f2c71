"""A few broken images of each class, for the report's page."""

import io
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from ...measures import LEVELS
from ..attacks.nearest import NearestExamples
from ..attacks.search import Search

_PER_CLASS, _LARGEST_SIDE = 4, 112


@dataclass(frozen=True)
class BrokenImage:
    """An image that the model had right. All but one are kept small, and as bytes."""

    clean: Tensor
    adversarial: Tensor
    prediction: int
    is_exact: bool  # Shrinking an image smooths its change away, so the leading pair is not shrunk.


BrokenImages = Mapping[int, list[BrokenImage]]  # By their true class.


class Gallery:
    def __init__(self) -> None:
        self.by_class: dict[int, list[BrokenImage]] = defaultdict(list)

    def add(self, search: Search) -> None:
        model = search.model
        fooled = model.is_open & ~search.still_robust & (search.predictions != model.y)
        self._keep(search, search.worst, fooled.nonzero().flatten())

    def add_nearest(self, nearest: NearestExamples) -> None:
        """Those of a middling distance come first, so that the leading pair is a typical one."""
        rows = (nearest.model.is_open & nearest.distances.isfinite()).nonzero().flatten()
        distances = nearest.distances[rows]
        self._keep(nearest, nearest.points, rows[(distances - distances.median()).abs().argsort()])

    def _keep(self, found: Search | NearestExamples, examples: Tensor, rows: Tensor) -> None:
        model = found.model
        for row in rows[(model.predictions == model.y)[rows]].tolist():
            is_first = not self.by_class
            shown = self.by_class[int(model.y[row])]
            if len(shown) < _PER_CLASS:
                clean, attacked = (
                    image.to("cpu", copy=True) if is_first else _thumbnail(image)
                    for image in (model.x[row], examples[row])
                )
                shown.append(BrokenImage(clean, attacked, int(found.predictions[row]), is_first))


@dataclass(frozen=True)
class Twins:
    """A clean image and its attacked twin, as PNG files, with what the model says of each."""

    clean: bytes
    attacked: bytes
    label: str
    taken_for: str
    change: bytes = b""  # Stretched, so that the largest is black or white.
    largest_change: float = 0  # In levels of a byte.

    @classmethod
    def small(cls, image: BrokenImage, label: int, names: Mapping[int, str]) -> "Twins":
        pair = image.clean, image.adversarial
        clean, attacked = (_png(_thumbnail(one) if image.is_exact else one) for one in pair)
        return cls(clean, attacked, class_name(label, names), class_name(image.prediction, names))

    @classmethod
    def leading(cls, images: BrokenImages, names: Mapping[int, str]) -> "Twins | None":
        """The one pair that has every pixel as the model saw it."""
        for label, (image, *_) in images.items():
            if image.is_exact:
                change = image.adversarial - image.clean
                largest = float(change.abs().max())
                stretched = 0.5 + change / (2 * largest or 1)
                return cls(
                    _png(_as_bytes(image.clean)),
                    _png(_as_bytes(image.adversarial)),
                    class_name(label, names),
                    class_name(image.prediction, names),
                    _png(_as_bytes(stretched)),
                    largest * LEVELS,
                )
        return None


def class_name(label: int, names: Mapping[int, str]) -> str:
    return names.get(label, f"class {label}")


def _thumbnail(image: Tensor) -> Tensor:
    scale = _LARGEST_SIDE / max(image.shape[1:])
    if scale < 1:
        size = [max(1, round(side * scale)) for side in image.shape[1:]]
        image = torch.nn.functional.interpolate(image[None], size, mode="area")[0]
    return _as_bytes(image)


def _as_bytes(image: Tensor) -> Tensor:
    image = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    return (image * LEVELS).round().byte().cpu()


def _png(image: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return file.getvalue()
