"""What `distances` returns."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gccs_plugin.arguments.checks import check_number
from gccs_plugin.threat_models.norms import NORMS

from ...measures import WarningRecord
from ...storage import to_json
from .curve import Axis, curve_text
from .files import ReportFiles, audit_files, save_audit
from .gallery import BrokenImages
from .image_table import ImageOutcomes
from .records import DistanceRecord, Provenance, image_shape


@dataclass(frozen=True, eq=False)
class DistanceReport:
    """Each image's smallest perturbation found, which is an upper bound on the true one.

    Attributes:
        norm: "linf", "l2", "l1" or "l0".
        distances: For each image, the size of that perturbation: 0 if the model has it wrong
            already, and infinite if none was found.
        adversarial: The examples at those distances. An image that has none is unchanged.
        correct: For each image, whether the model is right on it as it is.
        labels: Each image's true class.
        warnings: Signs that the distances are too large; empty for a sound model.
        targets: In a targeted search, each image's target. The distances are then to that class.
        class_names: The classes' names, where `gccs audit` knows them.
        provenance: What was audited and how, as `audit.json` records it.
    """

    norm: str
    distances: Tensor = field(repr=False)
    adversarial: Tensor = field(repr=False)
    correct: Tensor = field(repr=False)
    labels: Tensor = field(repr=False)
    warnings: list[WarningRecord]
    targets: Tensor | None = field(default=None, repr=False)
    class_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    _predictions: tuple[Tensor, Tensor] = field(kw_only=True, repr=False)  # Clean, attacked.
    _broken_images: BrokenImages = field(default_factory=dict, kw_only=True, repr=False)
    provenance: Provenance | None = field(default=None, repr=False)

    @property
    def clean(self) -> float:
        """The accuracy on the images as they are."""
        return int(self.correct.sum()) / len(self.correct)

    @property
    def median(self) -> float:
        """The least budget at which half of all the images are wrong."""
        return float(self.distances.median())

    def robust_at(self, eps: float) -> float:
        """The share of the images that have no example within `eps`."""
        budget = check_number("eps", eps, allow_zero=True)
        if budget:
            values = math.prod(image_shape(self.adversarial, self.provenance))
            budget = NORMS[self.norm]().with_rounding(budget, values)
        return int((self.distances > budget).sum()) / len(self.distances)

    def to_dict(self) -> dict[str, Any]:
        """Everything but `adversarial`, as plain JSON. An infinite distance is None."""
        return json.loads(to_json(self._record()))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the files that `AuditReport.save` does. The page has the curve."""
        save_audit(Path(folder), audit_files(self.provenance, [self._part()]))

    def _record(self) -> DistanceRecord:
        return DistanceRecord(
            self.norm,
            self.clean,
            _finite(self.median),
            list(map(_finite, self.distances.tolist())),
            self.warnings,
            dict(self.class_names),
            self.correct.tolist(),
            self.labels.tolist(),
            None if self.targets is None else self.targets.tolist(),
            (self._predictions[0].tolist(), self._predictions[1].tolist()),
        )

    def _part(self) -> ReportFiles:
        clean, attacked = self._predictions
        found = torch.isfinite(self.distances)
        return ReportFiles(
            self._record(),
            self.adversarial,
            self.labels,
            ImageOutcomes(self.labels, clean, found, attacked, self.distances, self.class_names),
            self._broken_images,
        )

    def __str__(self) -> str:
        norm = NORMS[self.norm]()
        axis = Axis.covering(self.distances.numpy(), norm)
        median = axis.text(self.median) if math.isfinite(self.median) else "not reached"
        lines = [
            f"{len(self.distances)} images, smallest perturbations in {norm.symbol}",
            f"median      {median}",
            *curve_text(axis, self.robust_at, "accuracy" if self.targets is None else "off target"),
        ]
        if self.provenance and self.provenance.assumption:
            lines.append(f"assumed     {self.provenance.assumption}")
        return "\n".join([*lines, *(f"WARNING {warning}" for warning in self.warnings)])


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
