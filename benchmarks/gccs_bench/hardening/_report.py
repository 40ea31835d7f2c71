"""What hardening found: the audits before and after, and the trade-off on validation images."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.threat_models.norms import NORMS

from ..auditing import AuditReport
from ..measures import Comparison, in_points, paired_difference
from ..rendering import TextTable, page
from ..storage import Json, RecordFormat
from ..training import History
from ._selection import Candidate, Selection


@dataclass(frozen=True)
class Change:
    """One accuracy before and after, on the same images."""

    images: int
    before: float
    after: float
    change: Comparison

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> "Change":
        old, new = (float(one.double().mean()) for one in (before, after))
        return cls(len(before), old, new, paired_difference(after, before))


@dataclass(frozen=True)
class HardeningRecord:
    version: str  # Of the release that wrote it.
    model: str
    norm: str
    eps: float
    max_clean_drop: float
    failure: str | None
    test: dict[str, Change | None]  # The clean accuracy and the worst case.
    validation: Selection
    settings: dict[str, Any]
    notes: list[str]


def _with_shares(plain: Json) -> Json:
    """In version 1, a candidate was the trained weights alone, at some epoch."""
    validation = plain["validation"]
    candidates = [validation["original"], validation["chosen"], *validation["candidates"]]
    for one in filter(None, (*candidates, *validation["vetoed"])):
        one.setdefault("share", 1.0 if one.get("epoch") else 0.0)
    return plain


HARDENING_RECORD = RecordFormat(
    "hardening.json", "gccs-hardening", 2, HardeningRecord, _with_shares
)


@dataclass(frozen=True)
class HardeningReport:
    model: str
    notes: list[str]
    settings: dict[str, Any]
    max_clean_drop: float
    selection: Selection
    history: History
    before: AuditReport
    after: AuditReport | None = None
    clean: Change | None = None  # On all the test images, of which the audits attack a sample.

    @property
    def worst_case(self) -> Change | None:
        return Change.of(self.before.survived, self.after.survived) if self.after else None

    @property
    def failure(self) -> str | None:
        """Why there are no weights."""
        limit = f"{100 * self.max_clean_drop:g} points"
        if self.clean is None or self.worst_case is None:
            return f"nothing within {limit} of the model's clean accuracy was more robust"
        if self.worst_case.change.difference <= 0:
            return "the best model is no more robust on the test images"
        return None

    @property
    def veto_note(self) -> str:
        if not (self.selection.vetoed and self.after):
            return ""
        return (
            "The first choice broke the limit on these images. They have thus taken part in the "
            "choice, and may flatter the clean accuracy a little."
        )

    def __str__(self) -> str:
        texts = [str(self._trade_off())]
        if self.after:
            remarks = [self.veto_note, *(f"WARNING {warning}" for warning in self.after.warnings)]
            texts.append("\n".join(filter(None, [str(self._test_table()), *remarks])))
        return "\n\n".join([*texts, *self._assumptions])

    @property
    def _assumptions(self) -> list[str]:
        provenance = self.before.provenance
        return [provenance.assumption] if provenance and provenance.assumption else []

    def record(self) -> HardeningRecord:
        return HardeningRecord(
            __version__,
            self.model,
            self.before.norm,
            self.before.eps,
            self.max_clean_drop,
            self.failure,
            {"clean": self.clean, "worst_case": self.worst_case},
            self.selection,
            self.settings,
            [*self.notes, *self._assumptions],
        )

    def page(self, figure: bytes | None) -> bytes:
        tables = [self._test_table(), self._trade_off()] if self.after else [self._trade_off()]
        return page("hardening", report=self, tables=tables, figure=figure)

    def _test_table(self) -> TextTable:
        norm, rows = NORMS[self.before.norm](), []
        for name, one in (("Clean", self.clean), ("Worst case", self.worst_case)):
            assert one is not None
            shares = f"{one.before:.1%}", f"{one.after:.1%}"
            rows.append([name, f"{one.images:,}", *shares, in_points(one.change)])
        header = ["", "Images", "Before", "After", "Change in points, with its 95% interval"]
        title = f"Test images, at {norm.symbol} {norm.budget_text(self.before.eps)}"
        return TextTable(title, header, rows)

    def _trade_off(self) -> TextTable:
        selection = self.selection

        def row(one: Candidate) -> list[str]:
            mark = "chosen" if one == selection.chosen else ""
            if one in selection.vetoed:
                mark = "over the limit on test images"
            return [one.recipe, f"{one.share:g}", f"{one.clean:.1%}", f"{one.robust:.1%}", mark]

        title = (
            f"The trade-off on {selection.images:,} validation images, where clean accuracy must "
            f"be at least {max(0, selection.floor):.1%}"
        )
        header = ["Recipe", "Share of new weights", "Clean", "Under PGD", ""]
        return TextTable(title, header, list(map(row, [selection.original, *selection.candidates])))
