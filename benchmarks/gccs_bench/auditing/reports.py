"""The reports that an audit returns: at one budget, or of the smallest perturbations."""

import html
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

import torch
from pydantic import ConfigDict, PlainValidator
from torch import Tensor, nn

from gccs_plugin._support.checks import check_number
from gccs_plugin._support.preprocessing import Normalize, Preprocessing
from gccs_plugin.adversarial.norms import NORMS

from ..measures import (
    Comparison,
    Interval,
    WarningRecord,
    accuracy_interval,
    budget_text,
    paired_difference,
)
from ..storage.records import Json, RecordFormat
from .figures import Axis, ExamplePair, ShownImages

if TYPE_CHECKING:
    from .saving import Findings


@dataclass(frozen=True)
class Provenance:
    """Records what was audited and how. Version 1 of audit.json has only notes and sources."""

    model: str | None = None
    weights_sha256: str | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    effort: str | None = None
    seed: int | None = None
    network: str | None = None  # This names the architecture, if the model is a file of weights.
    dataset: str | None = None
    outputs: list[int] | None = None  # Each label has one of these outputs. The rest are masked.
    notes: list[str] = field(default_factory=list)
    sources: list[str] | list[int] = field(default_factory=list)
    assumption: str | None = None  # It says that the images are taken to be unseen, unchecked.


@dataclass(frozen=True, kw_only=True)
class AuditRecord(Provenance):
    """Holds the contents of audit.json, with each report as its `to_dict` gives it."""

    version: str  # This is the release that wrote the file.
    reports: list[Json]
    distances: Json | None = None


@dataclass(frozen=True)
class Difference:
    """Holds the second model's accuracies minus the first's. Models are numbered from 1."""

    first: int
    second: int
    clean: Comparison
    robust: Comparison


@dataclass(frozen=True)
class ComparisonAtBudget:
    """Compares several models at one budget."""

    norm: str
    eps: float
    differences: list[Difference]
    transfer: list[list[float | None]]  # The diagonal has the robust accuracies.


@dataclass(frozen=True)
class ModelComparison:
    """Holds the contents of comparison.json. Each model's audit is in one of the `folders`."""

    models: list[str]
    folders: list[str]
    budgets: list[ComparisonAtBudget]


AUDIT_RECORD = RecordFormat("audit.json", "gccs-audit", 2, AuditRecord, receipted=("images.csv",))
COMPARISON_RECORD = RecordFormat("comparison.json", "gccs-audit-comparison", 1, ModelComparison)


def preprocessing_record(
    model: nn.Module, steps: Preprocessing, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Describe the `steps` that come before `model`, or those inside a model that `wrap` made."""
    inner = next((part for part in model.modules() if isinstance(part, Normalize)), None)
    if inner is not None and steps.statistics is None:
        mean, std = (
            tuple(round(value, 6) for value in part.flatten().tolist())
            for part in (inner.mean, inner.std)
        )
        bgr = steps.bgr != (inner.order is not None)
        steps = Preprocessing((mean, std), bgr, "inside the model", steps.resizing)
    resizing = steps.resizing.description if steps.resizing else None
    return {"shape": list(shape), "resizing": resizing, **steps.to_dict()}


def _read_as(dtype: torch.dtype) -> PlainValidator:
    return PlainValidator(lambda values: torch.as_tensor(values, dtype=dtype))


# With these annotations, `from_json` reads a report straight from the lists in audit.json.
Mask = Annotated[Tensor, _read_as(torch.bool)]
Classes = Annotated[Tensor, _read_as(torch.long)]
Sizes = Annotated[Tensor, _read_as(torch.float32)]
Chances = Annotated[Tensor, _read_as(torch.float64)]

SEE_DISTANCES = (
    "No image is robust at this budget. The smallest perturbations say how far the model is from "
    "it: run gccs audit without --eps, or call gccs_bench.distances."
)
_WEAKEST_PRINTED = 3
_BAR_WIDTH = 50  # In a printed curve, the bar for 100% has this many characters.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """Holds what every kind of report says about the images, and saves or shows the report."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    norm: str
    correct: Mask
    labels: Classes
    warnings: list[WarningRecord]
    adversarial: Tensor
    class_names: Mapping[int, str] = field(default_factory=dict)
    targets: Classes | None = None
    predictions: tuple[Classes, Classes] | None = None
    provenance: Provenance | None = None
    shown_images: ShownImages = field(default_factory=dict)  # A loaded report has none.

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `audit.json`, `examples.safetensors`, `images.csv` and `audit.html` into `folder`.

        An audit that is already there is kept, in a numbered folder under `earlier`.
        """
        self._as_findings().save(Path(folder))

    @property
    def clean(self) -> float:
        """Return the accuracy with no attack."""
        return int(self.correct.sum()) / len(self.correct)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """Return C×H×W. It is empty for a loaded audit that has neither examples nor a shape."""
        recorded = self.provenance.preprocessing.get("shape", ()) if self.provenance else ()
        return tuple(self.adversarial.shape[1:] or recorded)

    def _as_findings(self) -> "Findings":
        from .saving import Findings

        return Findings([self])

    def _repr_html_(self) -> str:
        # The frame keeps the page's style out of the notebook.
        page = html.escape(self._as_findings().page().decode())
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'

    def _check_length(self, values: Tensor) -> None:
        if self.labels.ndim != 1 or not values.shape == self.correct.shape == self.labels.shape:
            raise ValueError("A report needs one entry for each image in each of its lists.")

    def _as_json(self, figures: dict[str, Any]) -> dict[str, Any]:
        shared = ("norm", "warnings", "correct", "labels", "targets", "predictions")
        fields = figures | {name: getattr(self, name) for name in shared}
        fields["class_names"] = dict(self.class_names)
        return json.loads(json.dumps(fields, default=Tensor.tolist))

    def _caveats(self) -> list[str]:
        assumption = self.provenance and self.provenance.assumption
        lines = [text_line("assumed", assumption)] if assumption else []
        return lines + [f"WARNING {warning}" for warning in self.warnings]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AuditReport(Report):
    """Holds the result of an audit at one budget. Accuracies are fractions of all the images.

    For a random model they are expected values, and `correct` and `survived` mark that many images:
    those on which it is most often right. In a notebook, a report shows its page.

    Attributes:
        eps: The budget.
        norm: "linf", "l2", "l1" or "l0".
        correct: For each image, whether the model classifies it correctly with no attack.
        survived: For each image, whether the model classified it correctly under every attack.
        by_attack: The accuracy left after each attack, in the order in which they ran.
        adversarial: The strongest example found for each image. Accuracy on these is `robust`.
        warnings: Signs that the robust accuracy is not real; empty for a sound model. Each is a
            string that also has a `kind`, such as "no gradient", and a `detail`.
        labels: Each image's true class.
        predictions: The model's classes for the clean images and for `adversarial`, with -1 where
            it abstains.
        sizes: The norm of each example's perturbation.
        chances: For a random model, how often it is right on each clean image and each example.
        class_names: The classes' names, where `gccs audit` knows them.
        targets: In a targeted audit, each image's target. `survived` and `robust` then count the
            images that were never given it, whether or not they are classified correctly.
        provenance: What was audited and how, as `audit.json` records it.
        images_sha256: A digest of the images and their labels.
        survived_autoattack: The same as `survived` for AutoAttack, where `gccs audit` ran it too.
    """

    eps: float
    survived: Mask
    by_attack: dict[str, float]
    sizes: Sizes | None = None
    chances: tuple[Chances, Chances] | None = None
    images_sha256: str = ""
    survived_autoattack: Mask | None = None

    def __post_init__(self) -> None:
        self._check_length(self.survived)

    @property
    def clean(self) -> float:
        """Return the accuracy with no attack."""
        return float(self.scores[0].sum()) / len(self.correct)

    @property
    def robust(self) -> float:
        """Return the robust accuracy, which is an upper bound on the true one."""
        return float(self.scores[1].sum()) / len(self.survived)

    @property
    def scores(self) -> tuple[Tensor, Tensor]:
        """Return what each image adds to the clean and to the robust accuracy, from 0 to 1."""
        return self.chances or (self.correct.double(), self.survived.double())

    @property
    def clean_interval(self) -> Interval:
        """Return Wilson's 95% interval for the clean accuracy."""
        return accuracy_interval(self.correct.numpy())

    @property
    def robust_interval(self) -> Interval:
        """Return Wilson's 95% interval for the robust accuracy."""
        return accuracy_interval(self.survived.numpy())

    @property
    def by_class(self) -> dict[int | str, float]:
        """Return the robust accuracy of each class that has images, by its index or its name."""
        means = class_means(self.labels, self.scores[1])
        return {self.class_names.get(label, label): mean for label, mean in means.items()}

    @property
    def balanced_clean(self) -> float:
        """Return the mean of the classes' clean accuracies."""
        return fmean(class_means(self.labels, self.scores[0]).values())

    @property
    def balanced_robust(self) -> float:
        """Return the mean of the classes' robust accuracies."""
        return fmean(class_means(self.labels, self.scores[1]).values())

    @property
    def autoattack(self) -> dict[str, Any] | None:
        """Return AutoAttack's robust accuracy, alone and together with the audit, if it ran."""
        if (theirs := self.survived_autoattack) is None:
            return None
        alone, both = (int(mask.sum()) / len(theirs) for mask in (theirs, theirs & self.survived))
        return {"robust": alone, "robust_with_audit": both, "survived": theirs}

    @property
    def is_broken(self) -> bool:
        """Tell whether the attacks succeeded on every image that was classified correctly."""
        return bool(self.eps and self.clean and not self.robust)

    def to_dict(self) -> dict[str, Any]:
        """Return everything but `adversarial`, as plain JSON with keys named like the fields."""
        names = (
            *("eps", "norm", "clean", "robust", "balanced_clean", "balanced_robust"),
            *("clean_interval", "robust_interval", "by_class", "by_attack", "survived"),
            *("sizes", "chances", "images_sha256", "autoattack"),
        )
        return self._as_json({name: getattr(self, name) for name in names})

    def __repr__(self) -> str:
        return (
            f"AuditReport(eps={self.eps:.4g}, norm={self.norm!r}, images={len(self.labels)}, "
            f"clean={self.clean:.4g}, robust={self.robust:.4g}, "
            f"warnings={[warning.kind for warning in self.warnings]})"
        )

    def __str__(self) -> str:
        return self.text(SEE_DISTANCES)

    def text(self, if_broken: str) -> str:
        """Return the report as text, with the sentence `if_broken` if no image is robust."""
        figure = "{:.1%} ({:.1%} to {:.1%})".format
        title = "robust accuracy" if self.targets is None else "off target"
        lines = [
            f"{len(self.correct):,} images, {budget_text(self.norm, self.eps)}, 95% intervals",
            text_line("clean accuracy", figure(self.clean, *self.clean_interval)),
            text_line(title, figure(self.robust, *self.robust_interval)),
            *self._lines_on_classes(),
        ]
        if theirs := self.autoattack:
            text = "{robust:.1%}, and {robust_with_audit:.1%} together with the audit"
            lines.append(text_line("AutoAttack", text.format(**theirs)))
        if self.is_broken and if_broken:
            lines.append(if_broken)
        return "\n".join([*lines, *self._caveats()])

    def _lines_on_classes(self) -> list[str]:
        """Return only those lines that add something to the overall accuracies."""
        lines, pair = [], "{:.1%} clean, {:.1%} attacked".format
        balanced = pair(self.balanced_clean, self.balanced_robust)
        if balanced != pair(self.clean, self.robust):
            lines.append(text_line("class-balanced", balanced))
        ranked = sorted(self.by_class.items(), key=lambda item: item[1])
        lowest, highest = ranked[0][1], ranked[-1][1]
        if lowest == highest:
            return lines
        weakest = [item for item in ranked[:_WEAKEST_PRINTED] if item[1] < highest]
        text = ", ".join(f"{name} ({accuracy:.1%})" for name, accuracy in weakest)
        if (tied := sum(accuracy == lowest for _, accuracy in ranked)) > _WEAKEST_PRINTED:
            text = f"{tied:,} of the {len(ranked):,} are at {lowest:.1%}"
        return [*lines, text_line("weakest classes", text)]


def text_line(title: str, text: str) -> str:
    """Return a line of a printed report, with its text in the second column."""
    return f"{title:<17}{text}"


def class_means(labels: Tensor, scores: Tensor) -> dict[int, float]:
    """Return the mean score of each class that has images."""
    sums, counts = labels.bincount(scores).tolist(), labels.bincount().tolist()
    return {label: sums[label] / count for label, count in enumerate(counts) if count}


def example_pair(report: Report) -> ExamplePair | None:
    """Return the image and adversarial example that open a page. A loaded report has none."""
    return ExamplePair.leading(report.shown_images, report.class_names)


def compare(first: AuditReport, second: AuditReport) -> Comparison:
    """Return the first report's robust accuracy minus the second's, paired image by image."""
    # A stored audit may lack its images' digest.
    differ = len({first.images_sha256, second.images_sha256} - {""}) > 1
    if differ or not torch.equal(first.labels, second.labels):
        raise ValueError("A paired comparison needs the same images and labels, in the same order.")
    if (first.eps, first.norm) != (second.eps, second.norm):
        raise ValueError(
            f"The reports have different budgets: {budget_text(first.norm, first.eps)} and "
            f"{budget_text(second.norm, second.eps)}."
        )
    targets = [
        None if report.targets is None else report.targets.tolist() for report in (first, second)
    ]
    if targets[0] != targets[1]:
        raise ValueError("The reports have different targets.")
    return paired_difference(first.survived.numpy(), second.survived.numpy())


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
            text_line(axis.symbol, measure),
        ]
        for eps in axis.budgets:
            accuracy = self.robust_at(eps)
            bar = "█" * round(_BAR_WIDTH * accuracy)
            lines.append(text_line(axis.text(eps), f"{accuracy:>6.1%}  {bar}".rstrip()))
            if not accuracy:
                break
        return "\n".join([*lines, *self._caveats()])
