"""`gccs audit` as a gate: the reasons for an exit status of 1."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..auditing import AuditedModel, AuditReport, Findings, load_audit
from ..experiment import AuditCommand
from ..measures import Comparison, budget_text, eps_text, in_points, paired_difference


@dataclass(frozen=True)
class SavedAudit:
    """A saved audit of the same images."""

    folder: Path
    reports: dict[float, AuditReport]

    @classmethod
    def read(cls, options: AuditCommand) -> "SavedAudit | None":
        if (folder := options.baseline) is None:
            return None
        if len(options.target) > 1:
            raise ValueError("--baseline is for one model. Audit each against its own.")
        home = folder.parent if folder.is_file() else folder
        if options.out and options.out.resolve() == home.resolve():
            raise ValueError("--out would replace the --baseline. Give it another folder.")
        budgets = (one for one in load_audit(folder) if isinstance(one, AuditReport))
        reports = {one.eps: one for one in budgets if one.norm == options.norm}
        if not reports:
            raise ValueError(f"The audit in {folder} has no budget in --norm {options.norm}.")
        return cls(folder, reports)

    def check(self, audited: AuditedModel, budgets: list[float], target: int | None) -> None:
        if missing := [eps for eps in budgets if eps not in self.reports]:
            raise ValueError(
                f"The audit in {self.folder} has eps {', '.join(map(eps_text, self.reports))}, but "
                f"not exactly {eps_text(missing[0])}. Leave --eps out to use its budgets."
            )
        first = next(iter(self.reports.values()))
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

    def changes(self, findings: Findings) -> dict[str, Comparison]:
        pairs = [(report, self.reports[report.eps]) for report in findings.reports]
        outcomes = {"clean accuracy": [one.correct for one in pairs[0]]}
        for pair in pairs:
            budget = budget_text(pair[0].norm, pair[0].eps)
            outcomes[f"the worst case at {budget}"] = list(map(_survivors, pair))
        return {name: paired_difference(*sides) for name, sides in outcomes.items()}

    def summary(self, findings: Findings) -> str:
        lines = (f"{name}  {in_points(one)}" for name, one in self.changes(findings).items())
        return "\n".join([f"Change from {self.folder}, in points, with 95% intervals", *lines])


def reasons_to_fail(
    options: AuditCommand, findings: Findings, baseline: SavedAudit | None
) -> Iterator[str]:
    clean = findings.every_report[0].clean
    if options.min_clean is not None and clean < options.min_clean:
        yield f"clean accuracy, {clean:.1%}, is below {options.min_clean:.1%}"
    if options.min_robust is not None:
        worst, budget = min(
            (int(_survivors(one).sum()) / len(one.survived), budget_text(one.norm, one.eps))
            for one in findings.reports
        )
        if worst < options.min_robust:
            yield f"the worst case at {budget}, {worst:.1%}, is below {options.min_robust:.1%}"
    for name, change in baseline.changes(findings).items() if baseline else ():
        if change.interval[1] < 0:  # The interval that `summary` prints.
            yield f"{name} is {-100 * change.difference:.1f} points below the baseline's"
    kinds = dict.fromkeys(one.kind for report in findings.every_report for one in report.warnings)
    if options.fail_on_warning and kinds:
        yield f"it drew warnings ({', '.join(kinds)})"


def _survivors(report: AuditReport) -> Tensor:
    theirs = report.survived_autoattack
    return report.survived if theirs is None else report.survived & theirs
