"""Keeps a few successful adversarial examples of each class, for the report's page."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from gccs_plugin.torch_guards.devices import rows_of

from ...measures import LEVELS

ABSTAINED = -1  # In a report's predictions.
_PER_CLASS, _LARGEST_SIDE = 4, 112
_MANY_CLASSES = 100  # Beyond this each keeps one image, since the page shows few of the classes.


@dataclass(frozen=True)
class ShownImage:
    """Holds a correctly classified image and its adversarial example, usually as thumbnails."""

    clean: Tensor
    adversarial: Tensor
    prediction: int
    is_exact: bool  # Shrinking smooths a perturbation away, so the leading pair is not shrunk.


ShownImages = dict[int, list[ShownImage]]  # The keys are the true classes.


def keep_for_page(
    shown: ShownImages, pair: Sequence[Tensor], labels: Tensor, predicted: Tensor, rows: Tensor
) -> None:
    """Add these rows' images and adversarial examples to `shown`, until each class has enough."""
    counts, chosen = Counter({label: len(kept) for label, kept in shown.items()}), []
    for row, label in zip(rows.tolist(), labels[rows].tolist(), strict=True):
        if counts[label] < (1 if len(counts) > _MANY_CLASSES else _PER_CLASS):
            counts[label] += 1
            chosen.append(row)
    on_host = (rows_of(images, torch.tensor(chosen, dtype=torch.long)).cpu() for images in pair)
    for row, *images in zip(chosen, *on_host, strict=True):
        is_first = not shown
        clean, attacked = (image.clone() if is_first else _thumbnail(image) for image in images)
        image = ShownImage(clean, attacked, int(predicted[row]), is_first)
        shown.setdefault(int(labels[row]), []).append(image)


@dataclass(frozen=True)
class ExamplePair:
    """Holds an image and its adversarial example as PNG files, with the class given to each."""

    clean: bytes
    attacked: bytes
    label: str
    taken_for: str
    change: bytes = b""  # The perturbation, scaled so that its extremes are black and white.
    largest_change: float = 0  # In levels of a byte.

    @classmethod
    def small(cls, image: ShownImage, label: int, names: Mapping[int, str]) -> "ExamplePair":
        """Return the pair as thumbnails."""
        pair = image.clean, image.adversarial
        clean, attacked = (
            _png(_thumbnail(pixels) if image.is_exact else pixels) for pixels in pair
        )
        return cls(clean, attacked, class_name(label, names), class_name(image.prediction, names))

    @classmethod
    def leading(cls, images: ShownImages, names: Mapping[int, str]) -> "ExamplePair | None":
        """Return the one pair that has every pixel as the model saw it."""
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
    return "“no answer”" if label == ABSTAINED else names.get(label, f"class {label}")


def _thumbnail(image: Tensor) -> Tensor:
    scale = _LARGEST_SIDE / max(image.shape[1:])
    if scale < 1:
        size = [max(1, round(side * scale)) for side in image.shape[1:]]
        image = torch.nn.functional.interpolate(image[None], size, mode="area")[0]
    return _as_bytes(image)


def _as_bytes(image: Tensor) -> Tensor:
    image = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    return (image * LEVELS).round().byte()


def _png(image: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.permute(1, 2, 0).numpy()).save(file, "PNG")
    return file.getvalue()
