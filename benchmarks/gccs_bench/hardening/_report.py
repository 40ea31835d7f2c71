"""What hardening found: the audits before and after, every class, and the trade-off."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from gccs_plugin import __version__

from ..auditing import AuditReport
from ..measures import budget_text, in_points
from ..rendering import BLANK, TextTable
from ..training import History
from ._record import Change, ClassChange, HardeningRecord
from ._selection import ROUNDING, Candidate, Selection

_CLASSES_PRINTED = 20


@dataclass(frozen=True, eq=False)
class HardeningReport:
    """Where nothing within the limit was more robust, `model` and all figures after it are None.

    Attributes:
        before: The audit of the given model, on test images that took no part in the choice.
        after: That of the hardened model, on the same images.
        model: The hardened copy, which takes the same input as the given model.
        clean: The clean accuracy on all the test images, of which the audits attack a sample. It
            has the fields `images`, `before`, `after` and `change`, which is a `Comparison`.
        balanced: Likewise, the mean of the classes' clean accuracies.
        classes: For each class, its `name`, and its `clean` and `worst_case` figures.
        dropped: The classes that the hardened model never predicts.
    """

    name: str
    max_clean_drop: float
    selection: Selection = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    history: History = field(repr=False)
    notes: list[str] = field(repr=False)
    division: str = field(repr=False)  # Where the validation images came from.
    dropped: list[str]
    before: AuditReport
    after: AuditReport | None = None
    model: nn.Module | None = field(default=None, repr=False)
    clean: Change | None = None
    balanced: Change | None = None
    classes: list[ClassChange] = field(default_factory=list, repr=False)
    files: list[str] = field(default_factory=list, repr=False)  # Those that hold the model.

    def _with_result(
        self, after: AuditReport, was_right: Tensor, is_right: Tensor, labels: Tensor
    ) -> "HardeningReport":
        """The tensors are of all the test images."""

        def of_class(label: int) -> ClassChange:
            rows, attacked = labels == label, after.labels == label
            survived = self.before.survived[attacked], after.survived[attacked]
            worst_case = Change.of(*survived) if attacked.any() else None
            clean = Change.of(was_right[rows], is_right[rows])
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
        """As `clean`, from the two audits."""
        return Change.of(self.before.survived, self.after.survived) if self.after else None

    @property
    def failure(self) -> str | None:
        """Why there is no model."""
        if self.selection.chosen:
            return None
        return f"nothing within {self._limit} of the model's clean accuracy was more robust"

    @property
    def warnings(self) -> list[str]:
        """What the test images show against the choice, which is never changed for them."""
        found = []
        if self.worst_case and self.worst_case.change.difference <= 0:
            found.append("On the test images, the hardened model is no more robust than before.")
        for name, one in (("clean", self.clean), ("balanced", self.balanced)):
            if one and (drop := one.before - one.after) > self.max_clean_drop + ROUNDING:
                found.append(
                    f"On the test images, the {name} accuracy fell by {100 * drop:.1f} points. The "
                    f"limit of {self._limit} held on the {self.selection.images:,} validation "
                    "images, and more of those would make it surer."
                )
                break
        hurt = [
            one for one in self._by_loss() if one.clean.change.interval[1] < -self.max_clean_drop
        ]
        found += [
            f"The clean accuracy of the class {one.name} fell from {one.clean.before:.1%} to "
            f"{one.clean.after:.1%}."
            for one in hurt[:_CLASSES_PRINTED]
        ]
        return found

    def __str__(self) -> str:
        texts = [f"{self._trade_off()}\n{self.division}"]
        if self.after:
            remarks = [f"WARNING {warning}" for warning in (*self.warnings, *self.after.warnings)]
            if self.dropped:
                remarks.append(f"The model never predicts its {len(self.dropped):,} other classes.")
            texts.append(str(self._class_table(_CLASSES_PRINTED)))
            texts.append("\n".join([str(self._test_table()), *remarks]))
        return "\n\n".join([*texts, *self._assumptions])

    @property
    def _limit(self) -> str:
        return f"{100 * self.max_clean_drop:g} points"

    @property
    def _budget(self) -> str:
        return budget_text(self.before.norm, self.before.eps)

    @property
    def _assumptions(self) -> list[str]:
        provenance = self.before.provenance
        return [provenance.assumption] if provenance and provenance.assumption else []

    def _by_loss(self) -> list[ClassChange]:
        return sorted(self.classes, key=lambda one: one.clean.change.difference)

    def _record(self) -> HardeningRecord:
        return HardeningRecord(
            __version__,
            self.name,
            self.before.norm,
            self.before.eps,
            self.max_clean_drop,
            self.failure,
            {"clean": self.clean, "balanced": self.balanced, "worst_case": self.worst_case},
            self.selection,
            self.settings,
            [*self.notes, *self._assumptions],
            self.classes,
            self.dropped,
            self.files,
        )

    def _test_table(self) -> TextTable:
        changes = {"Clean": self.clean, "Balanced": self.balanced, "Worst case": self.worst_case}
        rows = [
            [name, f"{one.images:,}", *_shares(one), in_points(one.change)]
            for name, one in changes.items()
            if one
        ]
        header = ["", "Images", "Before", "After", "Change in points, with its 95% interval"]
        return TextTable(f"Test images, at {self._budget}", header, rows)

    def _class_table(self, most: int | None = None) -> TextTable:
        shown, title = self._by_loss()[:most], "Each class, with the largest loss first"
        if len(shown) < len(self.classes):
            title = f"The {len(shown)} classes that lost most, of {len(self.classes):,}"
        rows = [
            [one.name, f"{one.clean.images:,}", *_shares(one.clean), *_shares(one.worst_case)]
            for one in shown
        ]
        header = ["Class", "Images", "Clean before", "After", "Worst case before", "After"]
        return TextTable(title, header, rows)

    def _trade_off(self) -> TextTable:
        selection = self.selection

        def row(one: Candidate) -> list[str]:
            mark = "" if selection.keeps_limit(one) else "over the limit"
            shares = (f"{share:.1%}" for share in (one.clean, one.balanced, one.robust))
            return [
                one.recipe,
                f"{one.share:g}",
                *shares,
                "chosen" if one == selection.chosen else mark,
            ]

        title = (
            f"The trade-off on {selection.images:,} validation images, where clean and balanced "
            f"accuracy may fall by {self._limit}"
        )
        header = ["Recipe", "Share of new weights", "Clean", "Balanced", "Under PGD", ""]
        blends = sorted(selection.candidates, key=lambda one: (one.recipe, one.share), reverse=True)
        return TextTable(title, header, list(map(row, [selection.original, *blends])))


def _shares(change: Change | None) -> list[str]:
    return [f"{change.before:.1%}", f"{change.after:.1%}"] if change else [BLANK, BLANK]
