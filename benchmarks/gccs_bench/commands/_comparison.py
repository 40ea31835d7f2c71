"""Several models in one `gccs audit`: paired differences, and a transfer matrix."""

import re
from dataclasses import dataclass
from itertools import combinations

from ..auditing import AuditedModel, AuditReport, Findings, transfer_matrix
from ..experiment import AuditCommand
from ..measures import Comparison, budget_text, in_points, paired_difference
from ..rendering import BLANK, TextTable, one_line
from ..storage import RecordFormat

_LONGEST_NAME = 60


def folder_names(models: list[AuditedModel]) -> list[str]:
    names = (re.sub(r"[^\w.-]+", "-", one.opened.source.name)[-_LONGEST_NAME:] for one in models)
    return [f"{number}-{name.strip('.-')}" for number, name in enumerate(names, 1)]


def beside_the_others(names: list[str], found: list[Findings], own: int) -> list[TextTable]:
    """For the page of model number `own`, a table at each budget."""
    tables = []
    for reports in zip(*(findings.reports for findings in found), strict=True):
        attacked = "Under attack" if reports[own].targets is None else "Off target"
        rows = []
        for at, (name, report) in enumerate(zip(names, reports, strict=True)):
            low, high = paired_difference(report.survived, reports[own].survived).interval
            verdict = "Better" if low > 0 else "Worse" if high < 0 else "No clear gap"
            shares = f"{report.clean:.1%}", f"{report.robust:.1%}"
            rows.append([name, "This model" if at == own else verdict, *shares])
        title = f"On the same images, at {budget_text(reports[own].norm, reports[own].eps)}"
        header = ["Model", "Beside this one", "Accuracy", attacked]
        tables.append(TextTable(title, header, rows, text_columns=2, stressed=attacked))
    return tables


@dataclass(frozen=True)
class Difference:
    """The second model's accuracies minus the first's. Models are numbered from 1."""

    first: int
    second: int
    clean: Comparison
    robust: Comparison


@dataclass(frozen=True)
class AtOneBudget:
    norm: str
    eps: float
    differences: list[Difference]
    transfer: list[list[float | None]]  # The diagonal has the worst cases.

    @classmethod
    def of(
        cls, models: list[AuditedModel], reports: list[AuditReport], options: AuditCommand
    ) -> "AtOneBudget":
        differences = [
            Difference(
                first,
                second,
                paired_difference(later.correct, earlier.correct),
                paired_difference(later.survived, earlier.survived),
            )
            for (first, earlier), (second, later) in combinations(enumerate(reports, 1), 2)
        ]
        batches = [one.images.batches(options.batch_size) for one in models]
        transfer = transfer_matrix(
            [one.opened.model for one in models], batches, reports, options.seed
        )
        for at, report in enumerate(reports):
            transfer[at][at] = report.robust
        return cls(reports[0].norm, reports[0].eps, differences, transfer)

    def __str__(self) -> str:
        budget = budget_text(self.norm, self.eps)
        lines = [f"Paired differences at {budget}, in points, 95% intervals"]
        lines += [
            f"{one.second} minus {one.first}   clean {in_points(one.clean)}, "
            f"worst case {in_points(one.robust)}"
            for one in self.differences
        ]
        numbers = [str(number) for number in range(1, len(self.transfer) + 1)]
        rows = [
            [number, *(BLANK if share is None else f"{share:.1%}" for share in row)]
            for number, row in zip(numbers, self.transfer, strict=True)
        ]
        title = "Transfer: each column's accuracy on examples made for each row's model"
        return "\n".join([*lines, "", str(TextTable(title, ["", *numbers], rows))])


@dataclass(frozen=True)
class ModelComparison:
    models: list[str]
    folders: list[str]
    budgets: list[AtOneBudget]

    @classmethod
    def of(
        cls, models: list[AuditedModel], found: list[Findings], options: AuditCommand
    ) -> "ModelComparison":
        by_budget = zip(*(findings.reports for findings in found), strict=True)
        budgets = [AtOneBudget.of(models, list(reports), options) for reports in by_budget]
        return cls([one.opened.source.name for one in models], folder_names(models), budgets)

    def __str__(self) -> str:
        names = (f"{number:<4}{one_line(name)}" for number, name in enumerate(self.models, 1))
        return "\n\n".join(["\n".join(names), *map(str, self.budgets)])


COMPARISON_RECORD = RecordFormat("comparison.json", "gccs-audit-comparison", 1, ModelComparison)
