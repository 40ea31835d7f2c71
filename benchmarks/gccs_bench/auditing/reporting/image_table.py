"""Writes images.csv, which has a line for each image."""

import math
from collections.abc import Sequence

import torch

from ...rendering import csv_file, csv_text
from .distances import DistanceReport
from .report import AuditReport

_COLUMNS = ("file", "label", "prediction", "fell", "fell_to", "distance")


def image_table(
    reports: Sequence[AuditReport], distances: DistanceReport | None, sources: Sequence[object]
) -> bytes | None:
    """Return the table, or None for a loaded audit that recorded no predictions.

    The columns `fell_to` and `distance` describe an image's nearest example in any report.
    """
    sizes, attacked, first = [], [], distances or reports[0]
    if distances and distances.predictions:
        sizes, attacked = [distances.distances], [distances.predictions[1]]
    for report in reports:
        if report.predictions and report.sizes is not None:
            sizes.append(report.sizes.masked_fill(report.survived, torch.inf))
            attacked.append(report.predictions[1])
    if not (sizes and first.predictions):
        return None
    smallest, nearest = torch.stack(sizes).min(dim=0)
    fell_to = torch.stack(attacked).gather(0, nearest[None])[0]
    fell = smallest.isfinite()
    if reports:  # An image then counts only if an attack succeeded within a budget.
        fell = ~torch.stack([report.survived for report in reports]).all(dim=0)

    def name(index: int) -> str:
        return csv_text(first.class_names.get(index, str(index)))

    rows: list[Sequence[object]] = [_COLUMNS]
    columns = first.labels, first.predictions[0], fell, fell_to, smallest
    for source, label, predicted, has_fallen, other, distance in zip(
        sources or range(len(fell)), *(column.tolist() for column in columns), strict=True
    ):
        clean = [csv_text(str(source)), name(label), name(predicted)]
        size = f"{distance:.7g}" if math.isfinite(distance) else ""
        rows.append([*clean, has_fallen, name(other) if has_fallen else "", size])
    return csv_file(rows)
