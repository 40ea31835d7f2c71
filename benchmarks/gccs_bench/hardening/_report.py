"""What hardening found: the audits before and after, and the trade-off on validation images."""

import base64
import json
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any

import jinja2
from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.threat_models.norms import NORMS

from ..auditing import AuditReport
from ..statistics import Comparison, in_points, paired_difference
from ..training import History, history_figure
from ._selection import Candidate, Selection

FORMAT, FORMAT_VERSION = "gccs-hardening", 2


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
        lines = [self._trade_off_title, *_aligned(self._trade_off_rows())]
        if self.after:
            lines += ["", self._test_title, *_aligned(self._test_rows())]
            lines += [self.veto_note] if self.veto_note else []
            lines += [f"WARNING {warning}" for warning in self.after.warnings]
        return "\n".join(lines)

    def to_json(self) -> str:
        changes = {"clean": self.clean, "worst_case": self.worst_case}
        record = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "version": __version__,
            "model": self.model,
            "norm": self.before.norm,
            "eps": self.before.eps,
            "max_clean_drop": self.max_clean_drop,
            "failure": self.failure,
            "test": {name: change and asdict(change) for name, change in changes.items()},
            "validation": asdict(self.selection),
            "settings": self.settings,
            "notes": self.notes,
        }
        return json.dumps(record, indent=1) + "\n"

    def page(self) -> str:
        source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
        template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
        tables = {self._test_title: self._test_rows()} if self.after else {}
        tables[self._trade_off_title] = self._trade_off_rows()
        figure = base64.b64encode(history_figure(self.history)).decode() if self.history else ""
        return template.render(report=self, tables=tables, figure=figure)

    @property
    def _test_title(self) -> str:
        norm = NORMS[self.before.norm]()
        return f"Test images, at {norm.symbol} {norm.budget_text(self.before.eps)}"

    @property
    def _trade_off_title(self) -> str:
        return (
            f"The trade-off on {self.selection.images:,} validation images, where clean accuracy "
            f"must be at least {max(0, self.selection.floor):.1%}"
        )

    def _test_rows(self) -> list[list[str]]:
        rows = [["", "Images", "Before", "After", "Change in points, with its 95% interval"]]
        for name, one in (("Clean", self.clean), ("Worst case", self.worst_case)):
            assert one is not None
            shares = f"{one.before:.1%}", f"{one.after:.1%}"
            rows.append([name, f"{one.images:,}", *shares, in_points(one.change)])
        return rows

    def _trade_off_rows(self) -> list[list[str]]:
        def row(one: Candidate) -> list[str]:
            mark = "chosen" if one == self.selection.chosen else ""
            if one in self.selection.vetoed:
                mark = "over the limit on test images"
            return [one.recipe, f"{one.share:g}", f"{one.clean:.1%}", f"{one.robust:.1%}", mark]

        header = ["Recipe", "Share of new weights", "Clean", "Under PGD", ""]
        return [header, *map(row, [self.selection.original, *self.selection.candidates])]


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
        for name, *cells in rows
    ]
