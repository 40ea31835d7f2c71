"""How a run went, epoch by epoch, as a table and a figure."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..figure_style import STYLE, encoded


class EpochRecord(NamedTuple):
    """The loss and the accuracy are those of the batches as they were trained on."""

    loss: float
    accuracy: float
    validation: float = math.nan  # The score by which the run chooses its epoch.


History = Sequence[EpochRecord]

HISTORY_COLUMNS = ("epoch", "loss", "training_accuracy", "validation_accuracy")


def history_paths(checkpoint: Path) -> tuple[Path, Path]:
    stem = checkpoint.name.removesuffix(".safetensors")
    return checkpoint.with_name(f"{stem}.history.csv"), checkpoint.with_name(f"{stem}.history.png")


def history_files(checkpoint: Path, history: History) -> dict[Path, bytes]:
    table, figure = history_paths(checkpoint)
    return {table: history_table(history), figure: history_figure(history)}


def history_table(history: History) -> bytes:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(HISTORY_COLUMNS)
    for epoch, record in enumerate(history, 1):
        writer.writerow([epoch, *("" if math.isnan(one) else f"{one:.6g}" for one in record)])
    return file.getvalue().encode()


def history_figure(history: History) -> bytes:
    """A PNG file."""
    import matplotlib
    from matplotlib.figure import Figure

    epochs = range(1, len(history) + 1)
    losses, accuracies, scores = zip(*history, strict=True)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7.5, 2.8))
        figure.subplots_adjust(left=0.09, right=0.98, bottom=0.17, top=0.95, wspace=0.25)
        left, right = figure.subplots(1, 2)
        left.plot(epochs, losses, marker=".")
        right.plot(epochs, [100 * one for one in accuracies], marker=".", label="Training")
        if not all(map(math.isnan, scores)):
            right.plot(epochs, [100 * one for one in scores], marker=".", label="Validation")
        left.set(xlabel="Epoch", ylabel="Training loss")
        right.set(xlabel="Epoch", ylabel="Accuracy (%)", ylim=(0, 102))
        right.legend(frameon=False, loc="lower right")
        for axes in (left, right):
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return encoded(figure, "png")
