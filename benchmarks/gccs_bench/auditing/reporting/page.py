"""audit.html: the conclusion, the curve, the classes, the warnings, and then an appendix."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gccs_plugin.threat_models.norms import NORMS

from ...measures import budget_text
from ...rendering import BLANK, TextTable, page
from .conclusion import audit_conclusion, interval_text
from .curve import curve_png
from .gallery import Twins, class_name
from .outcome import Outcome, distances_in
from .plain_warnings import plain_warnings
from .records import AuditRecord

_CLASSES_SHOWN = 10


class _ClassRow(NamedTuple):
    after: float
    before: float
    label: int
    images: int
    name: str


def audit_page(
    record: AuditRecord,
    outcomes: Sequence[Outcome],
    shape: Sequence[int],
    others: Sequence[TextTable] = (),
) -> bytes:
    """`outcomes` has one for each of the record's reports, after one for its distances."""
    by_size = sorted(outcomes, key=lambda one: one.eps)
    budgets = [one for one in by_size if not one.is_measured]
    lead = _leading(budgets) if budgets else outcomes[0]
    warnings = plain_warnings(one for found in (lead, *outcomes) for one in found.record.warnings)
    classes = _weakest_first(lead)
    names = lead.record.class_names
    pairs = [
        Twins.small(image, row.label, names)
        for row in classes[:_CLASSES_SHOWN]
        for image in lead.broken_images.get(row.label, [])
    ]
    rows = {"No attack": lead.safe_before}
    rows |= {one.budget: one.safe_after for one in by_size if one.eps}
    summary = audit_conclusion(lead, outcomes, warnings, shape)
    beyond = None
    if record.distances and not summary.twins:  # The budget broke nothing, so show what does.
        beyond = Twins.leading(outcomes[0].broken_images, names)
    return page(
        "audit",
        record=record,
        lead=lead,
        summary=summary,
        beyond=beyond,
        curve=_curve(record, lead, budgets),
        shares=[(name, shares.mean(), interval_text(shares)) for name, shares in rows.items()],
        others=others,
        classes=classes,
        most=_CLASSES_SHOWN,
        pairs=pairs,
        warnings=warnings,
        stages=_stages(record),
        facts=_facts(record, shape),
    )


def _leading(budgets: Sequence[Outcome]) -> Outcome:
    """The smallest budget that fells half of the images, or else the largest."""
    return next((one for one in budgets if one.share_fallen >= 0.5), budgets[-1])


def _curve(record: AuditRecord, lead: Outcome, budgets: Sequence[Outcome]) -> bytes | None:
    """One budget makes no curve."""
    audited = {0.0: float(lead.safe_before.mean())}
    audited |= {one.eps: float(one.safe_after.mean()) for one in budgets}
    if not lead.exposed or (record.distances is None and len(audited) < 3):
        return None
    distances = distances_in(record.distances) if record.distances else None
    measure = "Off target" if lead.target else "Accuracy"
    return curve_png(NORMS[lead.record.norm](), measure, audited, distances)


def _weakest_first(lead: Outcome) -> list[_ClassRow]:
    labels, names = lead.record.labels, lead.record.class_names
    before, after = (np.bincount(labels, one) for one in (lead.safe_before, lead.safe_after))
    return sorted(
        _ClassRow(after[at] / size, before[at] / size, at, size, class_name(at, names))
        for at, size in enumerate(np.bincount(labels).tolist())
        if size
    )


def _stages(record: AuditRecord) -> TextTable | None:
    reports = sorted(record.reports, key=lambda one: one.eps)
    # The largest budget comes first, as a budget of zero runs no stage.
    stages = dict.fromkeys(stage for one in reversed(reports) for stage in one.by_attack)
    rows = [
        {"Stage": stage}
        | {
            budget_text(one.norm, one.eps): (
                f"{one.by_attack[stage]:.1%}" if stage in one.by_attack else BLANK
            )
            for one in reports
        }
        for stage in stages
    ]
    return TextTable.of("What each stage of the attack left", rows) if rows else None


def _facts(record: AuditRecord, shape: Sequence[int]) -> dict[str, object]:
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
        "Written by": f"gccs-plugin {record.version}",
    }
    return {name: value for name, value in facts.items() if value is not None}
