"""What an audit returns."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...measures import (
    Comparison,
    Interval,
    WarningRecord,
    accuracy_interval,
    budget_text,
    paired_difference,
)
from ...storage import to_json
from .files import ReportFiles, audit_files, save_audit
from .gallery import BrokenImages, Twins
from .image_table import ImageOutcomes
from .records import AutoAttackRecord, BudgetRecord, Provenance

_WEAKEST_PRINTED = 3


class _ClassResult(NamedTuple):
    robust: float
    clean: float
    label: int


@dataclass(frozen=True, eq=False)
class AuditReport:
    """Accuracies are fractions of all the images.

    For a random model they are expected values, and `correct` and `survived` mark that many images:
    those on which it is most often right.

    Attributes:
        eps: The budget.
        norm: "linf", "l2", "l1" or "l0".
        correct: For each image, whether the model is right on it as it is.
        survived: For each image, whether the model stayed right under every attack.
        by_attack: The accuracy left after each attack, in the order in which they ran.
        adversarial: The worst version found of each image. Accuracy on these is `robust`.
        warnings: Signs that the figure is not real; empty for a sound model. Each is a string
            that also has a `kind`, such as "no gradient", and a `detail`.
        labels: Each image's true class.
        class_names: The classes' names, where `gccs audit` knows them.
        targets: In a targeted audit, each image's target. `survived` and `robust` then count the
            images that were never given it, whether or not the model has them right.
        provenance: What was audited and how, as `audit.json` records it.
        survived_autoattack: As `survived`, where `gccs audit` ran AutoAttack too.
    """

    eps: float
    norm: str
    correct: Tensor = field(repr=False)
    survived: Tensor = field(repr=False)
    by_attack: dict[str, float]
    adversarial: Tensor = field(repr=False)
    warnings: list[WarningRecord]
    _images: str = field(repr=False)
    labels: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long), repr=False)
    class_names: Mapping[int, str] = field(default_factory=dict, repr=False)
    targets: Tensor | None = field(default=None, repr=False)
    _predictions: tuple[Tensor, Tensor] | None = field(default=None, repr=False)  # Clean, attacked.
    _sizes: Tensor | None = field(default=None, repr=False)  # Of the changes in `adversarial`.
    _broken_images: BrokenImages = field(default_factory=dict, repr=False)
    _chances: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    provenance: Provenance | None = field(default=None, repr=False)
    survived_autoattack: Tensor | None = field(default=None, repr=False)

    @property
    def clean(self) -> float:
        """The accuracy on the images as they are."""
        return float(self._right()[0].sum()) / len(self.correct)

    @property
    def robust(self) -> float:
        """An upper bound on the true robust accuracy, not a certificate."""
        return float(self._right()[1].sum()) / len(self.survived)

    @property
    def clean_interval(self) -> Interval:
        """Wilson's 95% interval."""
        return accuracy_interval(self.correct.numpy())

    @property
    def robust_interval(self) -> Interval:
        """Wilson's 95% interval."""
        return accuracy_interval(self.survived.numpy())

    @property
    def by_class(self) -> dict[int | str, float]:
        """The worst-case accuracy of each class that has images, by its index or its name."""
        return {self._name(one.label): one.robust for one in self._classes()}

    @property
    def balanced_clean(self) -> float:
        """The mean of those classes' clean accuracies."""
        return fmean(one.clean for one in self._classes())

    @property
    def balanced_robust(self) -> float:
        """The mean of those classes' worst-case accuracies."""
        return fmean(one.robust for one in self._classes())

    def to_dict(self) -> dict[str, Any]:
        """Everything but `adversarial`, as plain JSON with keys named like the fields."""
        return json.loads(to_json(self._record()))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `audit.json`, `examples.safetensors`, `images.csv` and `audit.html` into `folder`.

        An audit that is already there is kept, in a numbered folder under `earlier`.
        """
        save_audit(Path(folder), audit_files(self.provenance, [self._part()]))

    def _record(self) -> BudgetRecord:
        return BudgetRecord(
            self.eps,
            self.norm,
            self.clean,
            self.robust,
            self.balanced_clean,
            self.balanced_robust,
            self.clean_interval,
            self.robust_interval,
            {str(name): value for name, value in self.by_class.items()},
            dict(self.by_attack),
            self.warnings,
            dict(self.class_names),
            self.correct.tolist(),
            self.survived.tolist(),
            self.labels.tolist(),
            _listed(self.targets),
            _listed_pair(self._predictions),
            _listed(self._sizes),
            _listed_pair(self._chances),
            self._images,
            self._autoattack(),
        )

    def _part(self) -> ReportFiles:
        outcomes = None
        if self._predictions and self._sizes is not None:
            clean, attacked = self._predictions
            distances = self._sizes.masked_fill(self.survived, torch.inf)
            outcomes = ImageOutcomes(
                self.labels, clean, ~self.survived, attacked, distances, self.class_names
            )
        return ReportFiles(
            self._record(), self.adversarial, self.labels, outcomes, self._broken_images
        )

    def _autoattack(self) -> AutoAttackRecord | None:
        if (theirs := self.survived_autoattack) is None:
            return None
        alone, both = (int(one.sum()) / len(theirs) for one in (theirs, theirs & self.survived))
        return AutoAttackRecord(alone, both, theirs.tolist())

    def _right(self) -> tuple[Tensor, Tensor]:
        """How often the model is right on each image, clean and attacked."""
        return self._chances or (self.correct.double(), self.survived.double())

    def _name(self, label: int) -> int | str:
        return self.class_names.get(label, label)

    def _classes(self) -> list[_ClassResult]:
        if not len(self.labels):
            return []
        sizes = self.labels.bincount().tolist()
        clean, robust = (self.labels.bincount(right).tolist() for right in self._right())
        return [
            _ClassResult(robust[label] / size, clean[label] / size, label)
            for label, size in enumerate(sizes)
            if size
        ]

    def __str__(self) -> str:
        title = "worst case" if self.targets is None else "off target"
        lines = [
            f"{len(self.correct)} images, {budget_text(self.norm, self.eps)}, 95% intervals",
            "clean       {:.1%} ({:.1%} to {:.1%})".format(self.clean, *self.clean_interval),
            "{}  {:.1%} ({:.1%} to {:.1%})".format(title, self.robust, *self.robust_interval),
        ]
        if weakest := sorted(self._classes())[:_WEAKEST_PRINTED]:
            classes = ", ".join(f"{self._name(one.label)} at {one.robust:.1%}" for one in weakest)
            lines += [
                f"balanced    {self.balanced_clean:.1%} unattacked, "
                f"{self.balanced_robust:.1%} attacked",
                f"weakest     {classes}",
            ]
        if theirs := self._autoattack():
            lines.append(
                f"AutoAttack  {theirs.robust:.1%}; with the audit {theirs.robust_with_audit:.1%}"
            )
        if self.provenance and self.provenance.assumption:
            lines.append(f"assumed     {self.provenance.assumption}")
        return "\n".join([*lines, *(f"WARNING {warning}" for warning in self.warnings)])


def _listed(values: Tensor | None) -> list[Any] | None:
    return None if values is None else values.tolist()


def _listed_pair(pair: tuple[Tensor, Tensor] | None) -> tuple[list[Any], list[Any]] | None:
    return None if pair is None else (pair[0].tolist(), pair[1].tolist())


def twins_of(report: AuditReport) -> Twins | None:
    """The pair of images for a page's conclusion. A report that was loaded has none."""
    return Twins.leading(report._broken_images, report.class_names)


def compare(first: AuditReport, second: AuditReport) -> Comparison:
    """The first report's worst-case accuracy minus the second's, paired image by image."""
    # A stored audit may lack its images' digest.
    differ = len({first._images, second._images} - {""}) > 1
    if differ or not torch.equal(first.labels, second.labels):
        raise ValueError("A paired comparison needs the same images and labels, in the same order.")
    if (first.eps, first.norm) != (second.eps, second.norm):
        raise ValueError(
            f"The reports have different budgets: {budget_text(first.norm, first.eps)} and "
            f"{budget_text(second.norm, second.eps)}."
        )
    if _listed(first.targets) != _listed(second.targets):
        raise ValueError("The reports have different targets.")
    return paired_difference(first.survived.numpy(), second.survived.numpy())
