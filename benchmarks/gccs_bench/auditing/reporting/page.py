"""Writes audit.html: the conclusion, the curve, the classes, the warnings and an appendix."""

from collections.abc import Sequence
from typing import NamedTuple

from gccs_plugin import __version__
from gccs_plugin.threat_models.norms import NORMS

from ...measures import budget_text
from ...rendering import BLANK, TextTable, page
from .conclusion import audit_conclusion, interval_text
from .curve import curve_png
from .distances import DistanceReport
from .gallery import ExamplePair, class_name
from .outcome import Outcome
from .plain_warnings import plain_warnings
from .records import Provenance
from .report import AuditReport, class_means, twins_of

_CLASSES_SHOWN = 10


class _ClassRow(NamedTuple):
    after: float
    before: float
    label: int
    images: int
    name: str


def audit_page(
    reports: Sequence[AuditReport], distances: DistanceReport | None, others: Sequence[TextTable]
) -> bytes:
    """Return the page of one model's audit. The tables in `others` compare it with other models."""
    reports = sorted(reports, key=lambda report: report.eps)
    budgets = list(map(Outcome.at_budget, reports))
    outcomes = [Outcome.at_typical_distance(distances), *budgets] if distances else budgets
    # The page leads with the smallest budget at which half of the attacks succeed.
    lead = next((outcome for outcome in budgets if outcome.success_rate >= 0.5), outcomes[-1])
    warnings = plain_warnings(
        warning for found in (lead, *outcomes) for warning in found.report.warnings
    )
    classes = _weakest_first(lead)
    pairs = [
        ExamplePair.small(image, row.label, lead.report.class_names)
        for row in classes[:_CLASSES_SHOWN]
        for image in lead.report.shown_images.get(row.label, [])
    ]
    rows = {"No attack": lead.safe_before}
    by_size = sorted(outcomes, key=lambda outcome: outcome.eps)
    rows |= {outcome.budget: outcome.safe_after for outcome in by_size if outcome.eps}
    summary = audit_conclusion(lead, outcomes, warnings)
    provenance = lead.report.provenance or Provenance()
    return page(
        "audit",
        record=provenance,
        lead=lead,
        summary=summary,
        # Where no attack succeeded within the budget, the page shows what it takes.
        beyond=twins_of(distances) if distances and not summary.twins else None,
        curve=_curve(lead, budgets, distances),
        shares=[(name, float(safe.mean()), interval_text(safe)) for name, safe in rows.items()],
        others=others,
        classes=classes,
        most=_CLASSES_SHOWN,
        pairs=pairs,
        warnings=warnings,
        stages=_stages(reports),
        facts=_facts(provenance, lead.report.image_shape),
    )


def _curve(
    lead: Outcome, budgets: Sequence[Outcome], distances: DistanceReport | None
) -> bytes | None:
    """Draw accuracy against the budget, unless there is only one budget to draw."""
    audited = {0.0: float(lead.safe_before.mean())}
    audited |= {outcome.eps: float(outcome.safe_after.mean()) for outcome in budgets}
    if not lead.exposed or (distances is None and len(audited) < 3):
        return None
    measure = "Off target" if lead.target else "Accuracy"
    found = distances.distances.numpy() if distances else None
    return curve_png(NORMS[lead.report.norm](), measure, audited, found)


def _weakest_first(lead: Outcome) -> list[_ClassRow]:
    labels, names = lead.report.labels, lead.report.class_names
    before, after = (class_means(labels, safe) for safe in (lead.safe_before, lead.safe_after))
    counts = labels.bincount().tolist()
    return sorted(
        _ClassRow(after[label], before[label], label, counts[label], class_name(label, names))
        for label in after
    )


def _stages(reports: Sequence[AuditReport]) -> TextTable | None:
    reports = [report for report in reports if report.by_attack]  # A budget of zero has none.
    stages = dict.fromkeys(stage for report in reversed(reports) for stage in report.by_attack)
    header = ["Attack", *(budget_text(report.norm, report.eps) for report in reports)]
    rows = [[stage, *(_left_after(report, stage) for report in reports)] for stage in stages]
    return TextTable("The accuracy left after each attack", header, rows) if rows else None


def _left_after(report: AuditReport, stage: str) -> str:
    return f"{report.by_attack[stage]:.1%}" if stage in report.by_attack else BLANK


def _facts(record: Provenance, shape: Sequence[int]) -> dict[str, object]:
    steps = record.preprocessing
    mean, std = steps.get("mean"), steps.get("std")
    facts = {
        "Model": record.model,
        "Network": record.network,
        "SHA-256 of the weights": record.weights_sha256,
        "Data": record.dataset,
        "Image shape": "×".join(map(str, shape)) or None,
        "Normalisation": f"mean {mean}, standard deviation {std}" if mean else None,
        "Effort": record.effort,
        "Seed": record.seed,
        "Written by": f"gccs-plugin {__version__}",
    }
    return {name: value for name, value in facts.items() if value is not None}
