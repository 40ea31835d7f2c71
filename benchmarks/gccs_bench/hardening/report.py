"""What hardening found, as a report, as hardening.json and as a page."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import scipy
from torch import Tensor, nn

from gccs_plugin import __version__

from ..auditing.page import Conclusion
from ..auditing.reports import AuditReport, example_pair
from ..auditing.wording import change_in_words, plain_warnings, visibility
from ..measures import (
    Comparison,
    accuracy_interval,
    budget_text,
    class_weights,
    in_points,
    paired_difference,
)
from ..rendering.pages import page
from ..rendering.tables import BLANK, TextTable, columns_from
from ..storage.records import Json, RecordFormat
from ..training.history import History
from .search import ENOUGH_IMAGES, ROUNDING, Candidate, Selection


@dataclass(frozen=True)
class Change:
    """Holds one accuracy before and after hardening, on the same images."""

    images: int
    before: float
    after: float
    change: Comparison

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> "Change":
        old, new = (float(right.double().mean()) for right in (before, after))
        return cls(len(before), old, new, paired_difference(after, before))

    @classmethod
    def balanced(cls, before: Tensor, after: Tensor, labels: Tensor) -> "Change":
        """Compare the balanced accuracies, in which every class counts the same."""
        old, new = (right.numpy() * class_weights(labels) for right in (before, after))
        change = paired_difference(new, old)
        # The exact test counts every image alike, so this one is read off the interval.
        low, high = change.interval
        z_score = scipy.stats.norm.ppf(0.975) * abs(high + low) / (high - low)
        change = replace(change, p_value=float(2 * scipy.stats.norm.sf(z_score)))
        return cls(len(before), float(np.mean(old)), float(np.mean(new)), change)


@dataclass(frozen=True)
class ClassChange:
    """Holds the changes in one class's clean accuracy and robust accuracy (`worst_case`)."""

    name: str
    clean: Change
    worst_case: Change | None  # This is None if none of its images was attacked.


HARDENING_RECORD = RecordFormat("hardening.json", "gccs-hardening", 4, Json)
_CLASSES_PRINTED = 20


@dataclass(frozen=True, eq=False)
class HardeningReport:
    """The result of hardening.

    If nothing within the limit was more robust, `model` and the figures after hardening are None.

    Attributes:
        before: The audit of the original model, on test images that took no part in the choice.
        after: The audit of the hardened model, on the same images.
        model: The hardened copy, which takes the same input as the original model.
        clean: The clean accuracy on all the test images, of which the audits attack a sample. It
            has the fields `images`, `before`, `after` and `change`, which is a `Comparison`.
        balanced: The mean of the classes' clean accuracies, with the same fields.
        classes: For each class, its `name`, and the changes in its `clean` accuracy and in its
            robust accuracy, `worst_case`.
        dropped: The classes that the hardened model never predicts.
    """

    name: str
    max_clean_drop: float
    selection: Selection = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    history: History = field(repr=False)
    notes: list[str] = field(repr=False)
    division: str = field(repr=False)  # This says where the validation images came from.
    dropped: list[str]
    before: AuditReport
    after: AuditReport | None = None
    model: nn.Module | None = field(default=None, repr=False)
    clean: Change | None = None
    balanced: Change | None = None
    classes: list[ClassChange] = field(default_factory=list, repr=False)
    files: list[str] = field(default_factory=list, repr=False)  # These hold the model.

    def _with_result(
        self, after: AuditReport, was_right: Tensor, is_right: Tensor, labels: Tensor
    ) -> "HardeningReport":
        """Add the audit of the hardened model, and its outcomes on all the test images."""

        def of_class(label: int) -> ClassChange:
            in_class, attacked = labels == label, after.labels == label
            survived = self.before.survived[attacked], after.survived[attacked]
            worst_case = Change.of(*survived) if attacked.any() else None
            clean = Change.of(was_right[in_class], is_right[in_class])
            return ClassChange(after.class_names[label], clean, worst_case)

        return replace(
            self,
            after=after,
            clean=Change.of(was_right, is_right),
            balanced=Change.balanced(was_right, is_right, labels),
            classes=list(map(of_class, labels.unique().tolist())),
        )

    @property
    def worst_case(self) -> Change | None:
        """The change in robust accuracy between the two audits, with the fields of `clean`."""
        return Change.of(self.before.survived, self.after.survived) if self.after else None

    @property
    def failure(self) -> str | None:
        """The reason why there is no hardened model, or None if there is one."""
        if self.selection.chosen:
            return None
        if not self.selection.candidates:
            return f"the loss or a weight was not finite in epoch {len(self.history)}"
        return f"nothing within {self._limit} of the model's clean accuracy was more robust"

    @property
    def uncertainty(self) -> str | None:
        """A caution, if the validation images are too few to tell whether the limit holds."""
        selection, chosen = self.selection, self.selection.chosen
        if chosen is None or not selection.is_uncertain(chosen):
            return None
        drop, most = 100 * selection.drop(chosen), 100 * chosen.drop_interval[1]
        lost = f"{drop:.1f} points" if drop > 0 else "nothing"
        return (
            f"The {selection.images:,} validation images are too few to tell whether the hardened "
            f"model keeps within {self._limit} of the original's clean and balanced accuracy. It "
            f"lost {lost} on them, and its true loss may be as much as {most:.1f} points, which "
            f"is {most - 100 * self.max_clean_drop:.1f} over the limit. With {ENOUGH_IMAGES:,} "
            "validation images, the limit is applied strictly."
        )

    @property
    def warnings(self) -> list[str]:
        """The ways in which the test images speak against the choice, which they never change."""
        found = []
        if self.worst_case and self.worst_case.change.difference <= 0:
            found.append("On the test images, the hardened model is no more robust than before.")
        for name, change in (("clean", self.clean), ("balanced", self.balanced)):
            if change and (drop := change.before - change.after) > self.max_clean_drop + ROUNDING:
                found.append(
                    f"On the test images, the {name} accuracy fell by {100 * drop:.1f} points. The "
                    f"limit of {self._limit} was judged on {self.selection.images:,} validation "
                    "images, and more of those would make it surer."
                )
                break
        hurt = [
            row for row in self._by_loss() if row.clean.change.interval[1] < -self.max_clean_drop
        ]
        found += [
            f"The clean accuracy of the class {row.name} fell from {row.clean.before:.1%} to "
            f"{row.clean.after:.1%}."
            for row in hurt[:_CLASSES_PRINTED]
        ]
        return found

    def __str__(self) -> str:
        choice = filter(None, [str(self._trade_off()), self.division, self._larger_limit])
        texts = [*filter(None, [self.uncertainty]), "\n".join(choice)]
        if self.after:
            remarks = [f"WARNING {warning}" for warning in (*self.warnings, *self.after.warnings)]
            if self.dropped:
                remarks.append(f"The model never predicts its {len(self.dropped):,} other classes.")
            texts.append(str(self._class_table()))
            texts.append("\n".join([str(self._test_table()), *remarks]))
        return "\n\n".join([*texts, *self._assumptions])

    @property
    def _limit(self) -> str:
        return f"{100 * self.max_clean_drop:g} points"

    @property
    def _larger_limit(self) -> str | None:
        """A sentence on what a larger limit would give, if this one costs robustness."""
        if (best := self.selection.ruled_out) is None:
            return None
        needed = math.ceil(1000 * (self.selection.drop(best) - ROUNDING)) / 1000
        return (
            f"--max-clean-drop {needed:g} would allow {best.description}, with {best.clean:.1%} "
            f"clean accuracy and {best.robust:.1%} under PGD on the validation images."
        )

    @property
    def _budget(self) -> str:
        return budget_text(self.before.norm, self.before.eps)

    @property
    def _assumptions(self) -> list[str]:
        provenance = self.before.provenance
        return [provenance.assumption] if provenance and provenance.assumption else []

    def _by_loss(self) -> list[ClassChange]:
        return sorted(self.classes, key=lambda row: row.clean.change.difference)

    def _record(self) -> Json:
        """Return the contents of hardening.json."""
        return {
            "version": __version__,
            "model": self.name,
            "norm": self.before.norm,
            "eps": self.before.eps,
            "max_clean_drop": self.max_clean_drop,
            "failure": self.failure,
            "test": {"clean": self.clean, "balanced": self.balanced, "worst_case": self.worst_case},
            "validation": self.selection,
            "settings": self.settings,
            "notes": [*self.notes, *self._assumptions],
            "classes": self.classes,
            "dropped": self.dropped,
            "files": self.files,
            "uncertainty": self.uncertainty,
        }

    def _test_table(self) -> TextTable:
        changes = {"Clean": self.clean, "Balanced": self.balanced, "Robust": self.worst_case}
        rows = [
            [name, f"{row.images:,}", *_percentages(row), in_points(row.change)]
            for name, row in changes.items()
            if row
        ]
        header = ["", "Images", "Before", "After", "Change in points, with its 95% interval"]
        return TextTable(f"Test images, at {self._budget}", columns_from(header, rows))

    def _class_table(self) -> TextTable:
        shown, title = self._by_loss()[:_CLASSES_PRINTED], "Each class, with the largest loss first"
        if len(shown) < len(self.classes):
            title = f"The {len(shown)} classes that lost most, of {len(self.classes):,}"
        rows = [
            [
                row.name,
                f"{row.clean.images:,}",
                *_percentages(row.clean),
                *_percentages(row.worst_case),
            ]
            for row in shown
        ]
        header = ["Class", "Images", "Clean before", "After", "Robust before", "After"]
        return TextTable(title, columns_from(header, rows))

    def _trade_off(self) -> TextTable:
        selection = self.selection

        def row(candidate: Candidate) -> list[str]:
            remark = ""
            if candidate == selection.chosen:
                remark = "chosen"
            elif not selection.is_allowed(candidate):
                remark = "over the limit"
            elif not selection.keeps_limit(candidate):
                remark = "may be over the limit"
            scores = candidate.clean, candidate.balanced, candidate.robust
            return [f"{100 * candidate.share:g}%", *(f"{score:.1%}" for score in scores), remark]

        title = (
            f"The trade-off on {selection.images:,} validation images, where clean and balanced "
            f"accuracy may fall by {self._limit}"
        )
        header = ["Hardened weights", "Clean", "Balanced", "Under PGD", ""]
        candidates = sorted([selection.original, *selection.candidates], key=lambda row: row.share)
        return TextTable(title, columns_from(header, map(row, candidates)))


def _percentages(change: Change | None) -> list[str]:
    return [f"{change.before:.1%}", f"{change.after:.1%}"] if change else [BLANK, BLANK]


_CLASSES_SHOWN = 10


def hardening_page(report: HardeningReport, figure: bytes) -> bytes:
    """Return the contents of report.html. `figure` is the training history as a PNG file."""
    audits = [report.after, report.before] if report.after else [report.before]
    return page(
        "hardening",
        report=report,
        summary=_conclusion(report),
        classes=report._by_loss(),
        most=_CLASSES_SHOWN,
        warnings=plain_warnings(warning for audit in audits for warning in audit.warnings),
        test_table=report._test_table(),
        trade_off=report._trade_off(),
        figure=figure,
        facts=_facts(report),
    )


def _conclusion(report: HardeningReport) -> Conclusion:
    before, clean, robust = report.before, report.clean, report.worst_case
    change = change_in_words(before.norm, before.eps) or f"a change of size {report._budget}"
    seen = visibility(before.norm, before.eps, before.adversarial.shape[1:])
    if report.after is None or clean is None or robust is None:
        return _without_a_model(report, seen)
    headline = (
        f"Against {change}, the hardened model is right on {robust.after:.0%} of the images, where "
        f"the original one was right on {robust.before:.0%}."
    )
    if report.warnings or report.after.warnings:
        headline += " Read the warnings before you rely on this."
    pair = example_pair(report.after)
    still = " The pair above is one on which it is still fooled." if pair else ""
    low, high = accuracy_interval(report.after.survived.numpy())
    answers = {
        "What was gained?": (
            f"An attacker who knows the model may change each image by {report._budget}. Under "
            f"that attack, its accuracy {_moved(robust)}. This is its robust accuracy. On more "
            f"images, expect {low:.1%} to {high:.1%}. A better attack could leave less.{still}"
        ),
        "What did it cost?": _cost(report, clean),
        "How visible is the change?": seen,
        "What should be done next?": _next_step(report, robust),
    }
    figures = {
        f"accuracy with no attack, from {clean.before:.1%}": f"{clean.after:.1%}",
        f"under attack at {report._budget}, from {robust.before:.1%}": f"{robust.after:.1%}",
    }
    return Conclusion(headline, figures, answers, pair)


def _without_a_model(report: HardeningReport, seen: str) -> Conclusion:
    before = report.before
    figures = {
        "accuracy of the original model with no attack": f"{before.clean:.1%}",
        f"under attack, at {report._budget}": f"{before.robust:.1%}",
    }
    if not report.selection.candidates:
        advice = {"What should be done next?": "Harden it again with a lower learning rate."}
        return Conclusion(f"Hardening failed: {report.failure}.", figures, advice, None)
    answers = {
        "Why is there no new model?": (
            f"Hardening was allowed to give up {report._limit} of accuracy on ordinary images, "
            "both in total and as an average of the classes. Every version that it tried either "
            "lost more than that or was no harder to fool."
        ),
        "How visible is the change?": seen,
        "What should be done next?": (
            "Keep the original model. The appendix shows what a larger loss of accuracy would buy. "
            "More training images, or a smaller change to defend against, may also help."
        ),
    }
    headline = f"Hardening found no better model within its limit of {report._limit} of accuracy."
    return Conclusion(headline, figures, answers, example_pair(before))


def _moved(accuracy: Change) -> str:
    verb = "rose" if accuracy.after > accuracy.before else "fell"
    moved = f"{verb} from {accuracy.before:.1%} to {accuracy.after:.1%}"
    if accuracy.after == accuracy.before:
        return f"stayed at {accuracy.after:.1%} on {accuracy.images:,} images"
    low, high = accuracy.change.interval
    luck = ", which may be chance" if low <= 0 <= high else ""
    return f"{moved} on {accuracy.images:,} images{luck}"


def _cost(report: HardeningReport, clean: Change) -> str:
    sentences = [f"With no attack, its accuracy {_moved(clean)}."]
    hardest_hit = report._by_loss()[0]
    if hardest_hit.clean.after < hardest_hit.clean.before:
        sentences.append(
            f"The class that lost most is “{hardest_hit.name}”, which {_moved(hardest_hit.clean)}."
        )
    else:
        sentences.append("No class lost any.")
    if count := len(report.dropped):
        sentences.append(f"As was asked, it never gives {count:,} of its former classes again.")
    return " ".join(sentences)


def _next_step(report: HardeningReport, robust: Change) -> str:
    if robust.change.difference <= 0:
        return "Keep the original model, since these images show no gain."
    if robust.change.interval[0] <= 0:
        return (
            "Test on more images before you replace the original model, since the gain is unsure."
        )
    return (
        "Decide whether what is left under attack is enough for the model's use. The new model "
        "takes the same input as the original one, so it can replace that as it is."
    )


def _facts(report: HardeningReport) -> dict[str, object]:
    given, written = report.before.provenance, report.after and report.after.provenance
    facts = {
        "Original model": report.name,
        "Its SHA-256": given and given.weights_sha256,
        "Hardened model": ", ".join(report.files) or None,
        "SHA-256 of what was audited": written and written.weights_sha256,
        "Dropped classes": ", ".join(report.dropped) or None,
        "Data": given and given.dataset,
        "Training images": f"{report.settings['training_images']:,}",
        "Effort": given and given.effort,
        "Seed": report.settings["seed"],
        "Written by": f"gccs-plugin {__version__}",
    }
    return {name: value for name, value in facts.items() if value is not None}
