"""The history of a training run, epoch by epoch, as a table and a figure."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..rendering import STYLE, csv_file, encoded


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
