"""images.csv: a line for each image."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...rendering import csv_file, csv_text

_COLUMNS = ("file", "label", "prediction", "fell", "fell_to", "distance")


class ImageOutcomes(NamedTuple):
    """What one report knows of each image."""

    labels: Tensor
    predictions: Tensor
    fell: Tensor
    fell_to: Tensor
    distances: Tensor  # Of its example. Infinite if it has none.
    class_names: Mapping[int, str]


def image_table(
    outcomes: Sequence[ImageOutcomes], fell: Tensor, sources: Sequence[object]
) -> bytes:
    """The class and the distance are those of an image's nearest example in any report."""
    first = outcomes[0]
    distances, nearest = torch.stack([one.distances for one in outcomes]).min(dim=0)
    fell_to = torch.stack([one.fell_to for one in outcomes]).gather(0, nearest[None])[0]

    def name(index: int) -> str:
        return csv_text(first.class_names.get(index, str(index)))

    rows: list[Sequence[object]] = [_COLUMNS]
    columns = (one.tolist() for one in (first.labels, first.predictions, fell, fell_to, distances))
    for source, label, predicted, has_fallen, other, distance in zip(
        sources or range(len(fell)), *columns, strict=True
    ):
        clean = [csv_text(str(source)), name(label), name(predicted)]
        size = f"{distance:.7g}" if math.isfinite(distance) else ""
        rows.append([*clean, has_fallen, name(other) if has_fallen else "", size])
    return csv_file(rows)
