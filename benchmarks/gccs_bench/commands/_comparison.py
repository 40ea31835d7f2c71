"""Compares several models in one `gccs audit`, by paired differences and a transfer matrix."""

import re
from itertools import combinations

from ..auditing import (
    AuditedModel,
    AuditReport,
    ComparisonAtBudget,
    Difference,
    Findings,
    ModelComparison,
    transfer_matrix,
)
from ..experiment import AuditCommand
from ..measures import budget_text, in_points, paired_difference
from ..rendering import BLANK, TextTable, one_line

_LONGEST_NAME = 60


def folder_names(models: list[AuditedModel]) -> list[str]:
    names = (
        re.sub(r"[^\w.-]+", "-", model.opened.source.name)[-_LONGEST_NAME:] for model in models
    )
    return [f"{number}-{name.strip('.-')}" for number, name in enumerate(names, 1)]


def beside_the_others(names: list[str], found: list[Findings], own: int) -> list[TextTable]:
    """Return a table at each budget, for the page of the model at the index `own`."""
    tables = []
    for reports in zip(*(findings.reports for findings in found), strict=True):
        attacked = "Robust accuracy" if reports[own].targets is None else "Off target"
        rows = []
        for index, (name, report) in enumerate(zip(names, reports, strict=True)):
            low, high = paired_difference(report.survived, reports[own].survived).interval
            verdict = "Better" if low > 0 else "Worse" if high < 0 else "No clear gap"
            shares = f"{report.clean:.1%}", f"{report.robust:.1%}"
            rows.append([name, "This model" if index == own else verdict, *shares])
        title = f"On the same images, at {budget_text(reports[own].norm, reports[own].eps)}"
        header = ["Model", "Beside this one", "Clean accuracy", attacked]
        tables.append(TextTable(title, header, rows, text_columns=2, stressed=attacked))
    return tables


def compared(
    models: list[AuditedModel], found: list[Findings], options: AuditCommand
) -> ModelComparison:
    """Pair the models' results, and try each model's adversarial examples on the others."""
    by_budget = zip(*(findings.reports for findings in found), strict=True)
    budgets = [_at_budget(models, list(reports), options) for reports in by_budget]
    names = [audited.opened.source.name for audited in models]
    return ModelComparison(names, folder_names(models), budgets)


def _at_budget(
    models: list[AuditedModel], reports: list[AuditReport], options: AuditCommand
) -> ComparisonAtBudget:
    differences = [
        Difference(
            first,
            second,
            paired_difference(later.correct, earlier.correct),
            paired_difference(later.survived, earlier.survived),
        )
        for (first, earlier), (second, later) in combinations(enumerate(reports, 1), 2)
    ]
    batches = [model.images.batches(options.batch_size) for model in models]
    transfer = transfer_matrix(
        [model.opened.model for model in models], batches, reports, options.seed
    )
    for index, report in enumerate(reports):
        transfer[index][index] = report.robust
    return ComparisonAtBudget(reports[0].norm, reports[0].eps, differences, transfer)


def comparison_text(comparison: ModelComparison) -> str:
    """Return the numbered models, and then their differences and transfer at each budget."""
    numbered = {str(number): name for number, name in enumerate(comparison.models, 1)}
    lines = [f"{number:<4}{one_line(name)}" for number, name in numbered.items()]
    for found in comparison.budgets:
        budget = budget_text(found.norm, found.eps)
        lines += ["", f"Paired differences at {budget}, in points, 95% intervals"]
        lines += [
            f"{pair.second} minus {pair.first}   clean {in_points(pair.clean)}, "
            f"robust {in_points(pair.robust)}"
            for pair in found.differences
        ]
        rows = [
            [number, *(BLANK if accuracy is None else f"{accuracy:.1%}" for accuracy in row)]
            for number, row in zip(numbered, found.transfer, strict=True)
        ]
        title = "Transfer: each column's accuracy on examples made for each row's model"
        lines += ["", str(TextTable(title, ["", *numbered], rows))]
    return "\n".join(lines)
