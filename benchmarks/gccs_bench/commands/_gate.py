"""Decides whether `gccs audit`, as a gate in CI, ends with an exit status of 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import scipy
from torch import Tensor

from ..auditing import AuditedModel, AuditReport, DistanceReport, Findings
from ..experiment import AuditCommand
from ..measures import Comparison, budget_text, eps_text, in_points, paired_difference

# Another seed or device moves the distances by less than this fraction, however many images agree.
_DISTANCE_TOLERANCE = 0.02
_LARGEST_RATIO = 10  # It bounds one image's weight, since a distance may be infinite.


@dataclass(frozen=True)
class Baseline:
    """Holds a saved audit of the same images, with which a new audit is compared."""

    folder: Path
    reports: dict[float, AuditReport]
    distances: DistanceReport | None

    @classmethod
    def read(cls, options: AuditCommand) -> "Baseline | None":
        if (path := options.baseline) is None:
            return None
        if len(options.target) > 1:
            raise ValueError("--baseline is for one model. Audit each against its own.")
        saved = Findings.read(path, with_examples=False)
        if {report.norm for report in saved.every_report} != {options.norm}:
            raise ValueError(f"The audit in {path} is not in --norm {options.norm}.")
        if not saved.reports and (options.min_robust is not None or options.attacks):
            raise ValueError(f"--min-robust and --attacks need a budget, and {path} has none.")
        reports = {report.eps: report for report in saved.reports}
        return cls(path.parent if path.is_file() else path, reports, saved.distances)

    @property
    def _first(self) -> AuditReport | DistanceReport:
        return self.distances or next(iter(self.reports.values()))

    def check(self, audited: AuditedModel, budgets: list[float], target: int | None) -> None:
        """Refuse an audit that has other budgets, images or targets."""
        if missing := [eps for eps in budgets if eps not in self.reports]:
            saved = ", ".join(map(eps_text, self.reports)) or "none"
            raise ValueError(
                f"The audit in {self.folder} has no eps of exactly {eps_text(missing[0])} (it has "
                f"{saved}). Leave --eps out to repeat what it measured."
            )
        first = self._first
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
        clean = paired_difference(findings.every_report[0].correct, self._first.correct)
        changes = {"clean accuracy": clean}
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
        if self.distances is None or findings.distances is None:
            return None
        now, before = findings.distances.distances.double(), self.distances.distances.double()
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
        if distance := self.distance_change(findings):
            text = "smallest perturbations  {:+.1%} ({:+.1%} to {:+.1%})"
            lines.append(text.format(distance.difference, *distance.interval))
        elif not self.distances and not any(
            report.robust for report in self.reports.values() if report.eps
        ):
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
        lowest, budget = min(
            (
                int(_survivors(report).sum()) / len(report.survived),
                budget_text(report.norm, report.eps),
            )
            for report in findings.reports
        )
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
    theirs = report.survived_autoattack
    return report.survived if theirs is None else report.survived & theirs
