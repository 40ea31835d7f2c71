"""The history of a training run, and the validation scores by which an epoch is chosen."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gccs_adapters.memory import BatchSize
from gccs_plugin._support.devices import exact_fp32
from gccs_plugin._support.networks import placement
from gccs_plugin.adversarial.ascent import margins, training_examples
from gccs_plugin.adversarial.norms import Ball, Norm

from ..data.dataset import ImagesInMemory, Split
from ..data.feed import correct
from ..measures import accuracy_interval, class_weights
from ..rendering.pages import STYLE, encoded
from ..rendering.tables import csv_file


class EpochRecord(NamedTuple):
    """Holds one epoch's loss and accuracy, as measured on the batches while they were trained."""

    loss: float
    accuracy: float
    validation: float = math.nan  # The score by which the run chooses its epoch.


History = Sequence[EpochRecord]

_COLUMNS = ("epoch", "loss", "training_accuracy", "validation_accuracy")


def history_names(checkpoint: str) -> tuple[str, str]:
    stem = checkpoint.removesuffix(".safetensors")
    return f"{stem}.history.csv", f"{stem}.history.png"


def history_files(checkpoint: str, history: History) -> dict[str, bytes]:
    table, figure = history_names(checkpoint)
    return {table: history_table(history), figure: history_figure(history)}


def history_table(history: History) -> bytes:
    cells = (
        ["" if math.isnan(value) else f"{value:.6g}" for value in record] for record in history
    )
    return csv_file([_COLUMNS, *([epoch, *row] for epoch, row in enumerate(cells, 1))])


def is_history(table: Path) -> bool:
    header = ",".join(_COLUMNS).encode()
    return table.is_file() and table.read_bytes().startswith(header)


def parsed_history(table: bytes) -> History:
    _, *rows = csv.reader(table.decode().splitlines())
    return [EpochRecord(*(float(cell or "nan") for cell in row[1:])) for row in rows]


def history_figure(history: History) -> bytes:
    """Draw the loss and the accuracies over the epochs, and return a PNG file."""
    import matplotlib
    from matplotlib.figure import Figure

    epochs = range(1, len(history) + 1)
    losses, accuracies, scores = zip(*history, strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7.5, 2.8))
        figure.subplots_adjust(left=0.09, right=0.98, bottom=0.17, top=0.95, wspace=0.25)
        left, right = figure.subplots(1, 2)
        left.plot(epochs, losses, marker=".")
        right.plot(epochs, [100 * value for value in accuracies], marker=".", label="Training")
        if not all(map(math.isnan, scores)):
            right.plot(epochs, [100 * value for value in scores], marker=".", label="Validation")
        left.set(xlabel="Epoch", ylabel="Training loss")
        right.set(xlabel="Epoch", ylabel="Accuracy (%)", ylim=(0, 102))
        right.legend(frameon=False, loc="lower right")
        for axes in (left, right):
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return encoded(figure, "png")


_ATTACK_STEPS = 10  # More steps would give a tighter score, but the attack runs after every epoch.
_CONSTANT_SHARE = 0.95  # A model has collapsed if one class gets this fraction of its predictions.


def accuracy(right: Tensor, labels: Tensor, *, balanced: bool) -> float:
    """Return the mean of `right`, in which each class counts the same if `balanced`."""
    weights = torch.from_numpy(class_weights(labels)) if balanced else 1.0
    return float((right.double() * weights).mean())


def collapse(z: Tensor, labels: Tensor, *, diverged: bool) -> str | None:
    """Return the reason why a model with these outputs has learnt nothing, or None if it has."""
    if diverged:
        return "its loss or a weight was not finite"
    if not z.isfinite().all():
        return "its outputs are not finite"
    predictions = z.argmax(dim=1)
    commonest = int(labels.bincount().max()) / len(labels)
    if commonest < _CONSTANT_SHARE <= int(predictions.bincount().max()) / len(labels):
        return "it nearly always predicts one class"
    chance = 1 / len(labels.unique())
    if chance < 1 and accuracy_interval((predictions == labels).numpy())[0] <= chance:
        return "it is no better than guessing"
    return None


@dataclass(frozen=True)
class RobustScore:
    """Measures accuracy under 10 steps of PGD on the margin loss (Carlini and Wagner 2017).

    Unlike cross-entropy, that loss does not saturate.
    """

    validation: Split
    eps: float
    norm: Norm
    balanced: bool

    def __call__(self, model: nn.Module) -> float:
        images = self.validation
        batch = BatchSize.for_images(images.shape)
        attacked = torch.cat(
            batch.map(lambda rows: self._attacked(model, *images[rows].tensors()), len(images))
        )
        survived = correct(model, Split.whole(ImagesInMemory(attacked), images.labels))
        return accuracy(survived & correct(model, images), images.labels, balanced=self.balanced)

    def _attacked(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        device = placement(model)[0]
        ball, y = Ball(x.to(device), self.eps, self.norm), y.to(device)
        start = torch.zeros_like(ball.centre)  # Every epoch gets the same start.
        with exact_fp32():
            found = training_examples(model, ball, _ATTACK_STEPS, lambda z: margins(z, y), start)
        return found.cpu()
