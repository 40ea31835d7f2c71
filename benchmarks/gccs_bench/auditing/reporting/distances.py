"""The report of each image's smallest perturbation."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import PlainValidator
from torch import Tensor

from gccs_plugin.arguments.checks import check_number
from gccs_plugin.threat_models.norms import NORMS

from .curve import Axis, curve_text
from .report import Report, text_line


def _from_stored(distances: list[float | None]) -> Tensor:
    return torch.tensor([math.inf if size is None else float(size) for size in distances])


def _to_stored(distance: float) -> float | None:
    return distance if math.isfinite(distance) else None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DistanceReport(Report):
    """Holds each image's smallest perturbation found, which is an upper bound on the true one.

    Attributes:
        norm: "linf", "l2", "l1" or "l0".
        distances: For each image, the size of that perturbation: 0 if the image is misclassified
            already, and infinite if none was found.
        adversarial: The examples at those distances. An image that has none is unchanged.
        correct: For each image, whether the model classifies it correctly with no attack.
        labels: Each image's true class.
        predictions: The model's classes for the clean images and for `adversarial`.
        warnings: Signs that the distances are too large; empty for a sound model.
        targets: In a targeted search, each image's target. The distances are then to that class.
        class_names: The classes' names, where `gccs audit` knows them.
        provenance: What was audited and how, as `audit.json` records it.
    """

    distances: Annotated[Tensor, PlainValidator(_from_stored)]

    def __post_init__(self) -> None:
        self._check_length(self.distances)

    @property
    def clean(self) -> float:
        """Return the accuracy with no attack."""
        return int(self.correct.sum()) / len(self.correct)

    @property
    def median(self) -> float:
        """Return the smallest budget at which half of all the images are misclassified."""
        return float(self.distances.median())

    @property
    def axis(self) -> Axis:
        """Return round budgets that cover the distances, with the way to write them."""
        return Axis.covering(self.distances.numpy(), NORMS[self.norm]())

    def robust_at(self, eps: float) -> float:
        """Return the fraction of the images that have no adversarial example within `eps`."""
        budget = check_number("eps", eps, allow_zero=True)
        if budget:
            budget = NORMS[self.norm]().with_rounding(budget, math.prod(self.image_shape))
        return int((self.distances > budget).sum()) / len(self.distances)

    def to_dict(self) -> dict[str, Any]:
        """Return everything but `adversarial`, as plain JSON. An infinite distance is None."""
        distances = list(map(_to_stored, self.distances.tolist()))
        return self._as_json(
            {"clean": self.clean, "median": _to_stored(self.median), "distances": distances}
        )

    def __repr__(self) -> str:
        return (
            f"DistanceReport(norm={self.norm!r}, images={len(self.labels)}, "
            f"clean={self.clean:.4g}, median={self.median:.4g}, "
            f"warnings={[warning.kind for warning in self.warnings]})"
        )

    def __str__(self) -> str:
        axis = self.axis
        median = axis.text(self.median) if math.isfinite(self.median) else "not reached"
        measure = "accuracy" if self.targets is None else "off target"
        lines = [
            f"{len(self.distances):,} images, smallest perturbations in {axis.symbol}",
            text_line("median", median),
            *(text_line(*row) for row in curve_text(axis, self.robust_at, measure)),
        ]
        return "\n".join([*lines, *self._caveats()])
