"""The audit's pictures: the curve of accuracy against the budget, and adversarial examples."""

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gccs_plugin._support.devices import rows_of
from gccs_plugin.adversarial.norms import Norm

from ..measures import LEVELS, eps_text
from ..rendering.pages import encoded, styled

# The printed curve has at most this many steps, which cover this share of the distances.
_MOST_STEPS, _COVERED = 12, 0.95
_MOST_LEVELS = 24  # An L∞ budget of up to 24/255 is written as such a fraction.
_MOST_TICKS = 6  # More would collide on a phone.


@dataclass(frozen=True)
class Axis:
    """Holds round budgets from zero, and writes a budget in the same unit as them."""

    symbol: str
    in_levels: bool
    budgets: list[float]

    @classmethod
    def covering(cls, distances: np.ndarray, norm: Norm) -> "Axis":
        """Return an axis up to a budget at which nearly every image is misclassified."""
        found = distances[np.isfinite(distances) & (distances > 0)]
        end = float(np.quantile(found, _COVERED)) if len(found) else 1.0
        in_levels = norm.has_usual_eps and end * LEVELS <= _MOST_LEVELS
        return cls.up_to(end, norm, _MOST_STEPS, in_levels=in_levels)

    @classmethod
    def up_to(cls, end: float, norm: Norm, most_steps: int, *, in_levels: bool) -> "Axis":
        """Return an axis from zero to at least `end`, in at most `most_steps` round steps."""
        scale = LEVELS if in_levels else 1
        least = max(end * scale / most_steps, 1 if norm.is_whole else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least) / scale
        steps = math.ceil(round(end / step, 6))
        return cls(norm.symbol, in_levels, [index * step for index in range(steps + 1)])

    def text(self, eps: float) -> str:
        return f"{eps * LEVELS:.3g}/{LEVELS}" if self.in_levels and eps else f"{eps:.4g}"


def curve_png(
    norm: Norm, measure: str, audited: Mapping[float, float], distances: np.ndarray | None
) -> bytes:
    """Draw a point for each `audited` budget, and the whole curve if there are distances."""
    from matplotlib.figure import Figure

    end = max(audited)
    in_levels = any("/" in eps_text(eps) for eps in audited)
    if distances is not None:
        covering = Axis.covering(distances, norm)
        end, in_levels = max(end, covering.budgets[-1]), covering.in_levels
    axis = Axis.up_to(end, norm, _MOST_TICKS, in_levels=in_levels)
    end = axis.budgets[-1]
    with styled():
        figure = Figure(figsize=(4.6, 2.7), layout="constrained")
        panel = figure.add_subplot(xlabel=f"Size of the perturbation, in {axis.symbol}")
        if distances is not None:
            ordered = np.sort(distances)
            budgets = np.unique([0, *ordered[ordered < end], end])
            left = 1 - np.searchsorted(ordered, budgets, side="right") / len(ordered)
            panel.step(budgets, 100 * left, where="post", color="C0", clip_on=False)
        shares = [100 * share for share in audited.values()]
        line = ":" if distances is None else ""  # Nothing is known between the points.
        panel.plot(list(audited), shares, f"o{line}", color="C0", clip_on=False)
        panel.set(xlim=(0, end), ylim=(0, 100), ylabel=f"{measure}, %")
        panel.set_xticks(axis.budgets, list(map(axis.text, axis.budgets)))
        panel.grid(alpha=0.25)
    return encoded(figure, "png", dpi=220)


ABSTAINED = -1  # A report has this prediction where the model abstains.
# The page keeps this many examples of a class, at up to this many pixels. More make a larger file.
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
    change: bytes = b""  # This is the perturbation, scaled so that its peak is black or white.
    largest_change: float = 0  # It is on a scale from 0 to 255.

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
        """Return the pair that opens the page, which is the only one kept at full size."""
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
