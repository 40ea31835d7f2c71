"""Comparing an audit with others: several models side by side, or one against a baseline in CI."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import scipy
from torch import Tensor

from ..auditing.from_files import AuditedModel, transfer_matrix
from ..auditing.reports import AuditReport, ComparisonAtBudget, Difference, ModelComparison
from ..auditing.saving import Findings
from ..measures import Comparison, budget_text, eps_text, in_points, paired_difference
from ..options.commands import AuditCommand
from ..rendering.tables import BLANK, TextTable, columns_from, one_line

_LONGEST_NAME = 60


def folder_names(models: list[AuditedModel]) -> list[str]:
    """Return a numbered subfolder's name for each model's audit."""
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
        columns = columns_from(header, rows)
        tables.append(TextTable(title, columns, text_columns=2, stressed=attacked))
    return tables


def compared(
    models: list[AuditedModel], found: list[Findings], options: AuditCommand
) -> ModelComparison:
    """Pair the models' results, and try each model's adversarial examples on the others."""
    budgets = []
    for reports in zip(*(findings.reports for findings in found), strict=True):
        differences = []
        for (first, earlier), (second, later) in combinations(enumerate(reports, 1), 2):
            clean = paired_difference(later.correct, earlier.correct)
            robust = paired_difference(later.survived, earlier.survived)
            differences.append(Difference(first, second, clean, robust))
        transfer = transfer_matrix(models, reports, options)
        budgets.append(ComparisonAtBudget(options.norm, reports[0].eps, differences, transfer))
    names = [audited.opened.source.name for audited in models]
    return ModelComparison(names, folder_names(models), budgets)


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
        lines += ["", str(TextTable(title, columns_from(["", *numbered], rows)))]
    return "\n".join(lines)


# Another seed or device moves the distances by less than this fraction, however many images agree.
_DISTANCE_TOLERANCE = 0.02
_LARGEST_RATIO = 10  # It bounds one image's weight, since a distance may be infinite.


@dataclass(frozen=True)
class Baseline:
    """Holds a saved audit of the same images, with which a new audit is compared."""

    folder: Path
    saved: Findings

    @classmethod
    def read(cls, options: AuditCommand) -> "Baseline | None":
        """Read the audit that --baseline names, or return None if that flag was not given."""
        if (path := options.baseline) is None:
            return None
        if len(options.target) > 1:
            raise ValueError("--baseline is for one model. Audit each against its own.")
        saved = Findings.read(path, with_examples=False)
        if {report.norm for report in saved.every_report} != {options.norm}:
            raise ValueError(f"The audit in {path} is not in --norm {options.norm}.")
        if not saved.reports and (options.min_robust is not None or options.attacks):
            raise ValueError(f"--min-robust and --attacks need a budget, and {path} has none.")
        return cls(path.parent if path.is_file() else path, saved)

    @property
    def reports(self) -> dict[float, AuditReport]:
        return {report.eps: report for report in self.saved.reports}

    def check(self, audited: AuditedModel, budgets: list[float], target: int | None) -> None:
        """Refuse an audit that has other budgets, images or targets."""
        if missing := [eps for eps in budgets if eps not in self.reports]:
            saved = ", ".join(map(eps_text, self.reports)) or "none"
            raise ValueError(
                f"The audit in {self.folder} has no eps of exactly {eps_text(missing[0])} (it has "
                f"{saved}). Leave --eps out to repeat what it measured."
            )
        first = self.saved.every_report[0]
        sources = first.provenance and first.provenance.sources
        if sources:
            is_same = sources == audited.sources
        else:
            is_same = first.labels.tolist() == audited.images.labels.tolist()
        if not is_same:
            raise ValueError(
                f"The audit in {self.folder} is of other images ({len(first.labels):,}, where this "
                f"one has {len(audited.images):,}). Use its --dataset, --attack-images and "
                "--sample, or save a new baseline."
            )
        targets = {None} if first.targets is None else set(first.targets.tolist())
        if targets != {target}:
            raise ValueError(f"The audit in {self.folder} has another --target-class.")

    def accuracy_changes(self, findings: Findings) -> dict[str, Comparison]:
        """Return the paired change of each accuracy, by its name."""
        first, first_saved = findings.every_report[0], self.saved.every_report[0]
        changes = {"clean accuracy": paired_difference(first.correct, first_saved.correct)}
        for report in findings.reports:
            name = f"robust accuracy at {budget_text(report.norm, report.eps)}"
            before = _survivors(self.reports[report.eps])
            changes[name] = paired_difference(_survivors(report), before)
        return changes

    def distance_change(self, findings: Findings) -> Comparison | None:
        """Return the relative change of the smallest perturbations, as a paired geometric mean.

        It covers the images that needed a perturbation in both audits, since the clean accuracy
        covers the rest. With fewer than two of those, it is None.
        """
        if self.saved.distances is None or findings.distances is None:
            return None
        now, before = findings.distances.distances.double(), self.saved.distances.distances.double()
        is_paired = (now > 0) & (before > 0) & (now.isfinite() | before.isfinite())
        logs = (now / before)[is_paired].clamp(1 / _LARGEST_RATIO, _LARGEST_RATIO).log()
        if (count := len(logs)) < 2:
            return None
        mean, error = float(logs.mean()), max(float(logs.std()) / math.sqrt(count), 1e-12)
        low, high = scipy.stats.t.interval(0.95, count - 1, mean, error)
        p_value = float(2 * scipy.stats.t.sf(abs(mean) / error, count - 1))
        return Comparison(math.expm1(mean), (math.expm1(low), math.expm1(high)), p_value)

    def summary(self, findings: Findings) -> str:
        """Return the changes as text, with a warning if the gate cannot see a regression."""
        lines = [f"Change from {self.folder}, with 95% intervals"]
        for name, change in self.accuracy_changes(findings).items():
            lines.append(f"{name}  {in_points(change)} points")
        has_robustness = any(report.robust for report in self.saved.reports if report.eps)
        if distance := self.distance_change(findings):
            text = "smallest perturbations  {:+.1%} ({:+.1%} to {:+.1%})"
            lines.append(text.format(distance.difference, *distance.interval))
        elif not self.saved.distances and not has_robustness:
            lines.append(
                "The baseline has no robust accuracy to lose. Save it without --eps, so that the "
                "smallest perturbations are compared too."
            )
        return "\n".join(lines)

    def regressions(self, findings: Findings) -> Iterator[str]:
        """Yield a reason for each figure whose printed interval shows a loss."""
        for name, change in self.accuracy_changes(findings).items():
            if change.interval[1] < 0:
                yield f"{name} is {-100 * change.difference:.1f} points below the baseline's"
        distance = self.distance_change(findings)
        if distance and distance.interval[1] < -_DISTANCE_TOLERANCE:
            yield f"the smallest perturbations are {-distance.difference:.1%} below the baseline's"


def reasons_to_fail(
    options: AuditCommand, findings: Findings, baseline: Baseline | None
) -> Iterator[str]:
    """Yield each way in which the audit misses what the gate's flags require."""
    clean = findings.every_report[0].clean
    if options.min_clean is not None and clean < options.min_clean:
        yield f"clean accuracy, {clean:.1%}, is below {options.min_clean:.1%}"
    if options.min_robust is not None:
        weakest = min(findings.reports, key=lambda report: int(_survivors(report).sum()))
        lowest = int(_survivors(weakest).sum()) / len(weakest.survived)
        budget = budget_text(weakest.norm, weakest.eps)
        if lowest < options.min_robust:
            yield f"robust accuracy at {budget}, {lowest:.1%}, is below {options.min_robust:.1%}"
    if baseline:
        yield from baseline.regressions(findings)
    kinds = dict.fromkeys(
        warning.kind for report in findings.every_report for warning in report.warnings
    )
    if options.fail_on_warning and kinds:
        yield f"the audit gave warnings ({', '.join(kinds)})"


def _survivors(report: AuditReport) -> Tensor:
    """Return which images withstood the audit, and AutoAttack too if that was run."""
    theirs = report.survived_autoattack
    return report.survived if theirs is None else report.survived & theirs
