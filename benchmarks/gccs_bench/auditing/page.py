"""Writing audit.html, which opens with a conclusion in plain words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.adversarial.norms import NORMS

from ..measures import accuracy_interval, budget_text
from ..rendering.pages import page
from ..rendering.tables import BLANK, TextTable, columns_from
from .figures import ExamplePair, class_name, curve_png
from .reports import (
    SEE_DISTANCES,
    AuditReport,
    DistanceReport,
    Provenance,
    Report,
    class_means,
    example_pair,
)
from .wording import Doubt, PlainWarning, change_in_words, plain_warnings, visibility, wipes_out


@dataclass(frozen=True, eq=False)
class Outcome:
    """Says which images are safe before and after the attack.

    An image is safe while it is classified correctly or, in a targeted audit, not as its target.
    Each tensor has a 0 or 1 for each image, or else the chance of that under a random model.
    """

    report: Report
    eps: float
    budget: str  # This is the budget as the page writes it.
    right: Tensor
    safe_after: Tensor

    @classmethod
    def at_budget(cls, report: AuditReport) -> "Outcome":
        return cls(report, report.eps, budget_text(report.norm, report.eps), *report.scores)

    @classmethod
    def at_typical_distance(cls, report: DistanceReport) -> "Outcome":
        """Return the outcome where half of the attacks succeed, or else all that ever do."""
        exposed = report.distances[(report.distances > 0) & ~_is_exempt(report)].sort().values
        nearer_half = exposed[: math.ceil(len(exposed) / 2)]
        eps = max(nearer_half[nearer_half.isfinite()].tolist(), default=0.0)
        budget = f"{report.axis.symbol} {report.axis.text(eps)}"
        return cls(report, eps, budget, report.correct.double(), (report.distances > eps).double())

    @property
    def is_measured(self) -> bool:
        """Tell whether the budget comes from the distances, and not from the user."""
        return isinstance(self.report, DistanceReport)

    @property
    def is_random(self) -> bool:
        return isinstance(self.report, AuditReport) and self.report.chances is not None

    @property
    def target(self) -> str | None:
        if self.report.targets is None:
            return None
        first, *others = self.report.targets.unique().tolist()
        name = class_name(first, self.report.class_names)
        return "the class that the attacker chose" if others else f"“{name}”"

    @property
    def safe_before(self) -> Tensor:
        report = self.report
        if report.targets is None:
            return self.right
        predicted = report.predictions[0] if report.predictions else report.labels
        return ((predicted != report.targets) | _is_exempt(report)).double()

    @property
    def exposed(self) -> float:
        """Return the number of images on which an attack could have succeeded."""
        return float(self.safe_before.sum() - _is_exempt(self.report).sum())

    @property
    def successes(self) -> float:
        return max(0.0, float(self.safe_before.sum() - self.safe_after.sum()))

    @property
    def success_rate(self) -> float:
        return self.successes / self.exposed if self.exposed else 0.0


def _is_exempt(report: Report) -> Tensor:
    """Mark the images whose target is their own class, since no attack on them counts."""
    return report.labels == (-1 if report.targets is None else report.targets)


_NEARLY_ALL, _FEW = 0.9, 0.1  # The page's advice changes at these attack success rates.


@dataclass(frozen=True)
class Conclusion:
    """Holds what the template macro `conclusion` shows."""

    headline: str
    figures: dict[str, str]  # These are shown in large type. The keys are their captions.
    answers: dict[str, str]  # The keys are the questions.
    pair: ExamplePair | None


def audit_conclusion(
    lead: Outcome, outcomes: Sequence[Outcome], warnings: list[PlainWarning]
) -> Conclusion:
    """Return the conclusion about `lead`, which also mentions the rest of the `outcomes`."""
    figures = {"accuracy with no attack": f"{lead.right.mean():.1%}"}
    answers = {
        "How accurate is the model?": _accuracy(lead),
        "What can an attacker do?": " ".join([_harm(lead), *_other_figures(lead, outcomes)]),
    }
    if lead.eps and lead.exposed:
        if lead.target:
            figures[f"can be steered to the target, at {lead.budget}"] = f"{lead.success_rate:.1%}"
        else:
            figures[f"robust accuracy, at {lead.budget}"] = f"{lead.safe_after.mean():.1%}"
        answers["How visible is the change?"] = visibility(
            lead.report.norm, lead.eps, lead.report.image_shape
        )
    answers["What should be done next?"] = _next_step(lead, warnings)
    headline = _headline(lead)
    if _casts_doubt(lead, warnings):
        headline += " Read the warnings before you rely on this."
    return Conclusion(headline, figures, answers, example_pair(lead.report))


def interval_text(scores: Tensor) -> str:
    """Return the 95% interval of the images' mean score."""
    return "{:.1%} to {:.1%}".format(*accuracy_interval(scores.numpy()))


def _headline(lead: Outcome) -> str:
    if not lead.right.any():
        return "The model is wrong on every image, even with no attack."
    if not lead.exposed:
        return "No image was left to attack."
    if not lead.eps and not lead.is_measured:
        return "The model was tested with no attack."
    verb = f"make the model say {lead.target}" if lead.target else "fool the model"
    if not lead.successes:
        size = "of any size" if lead.is_measured else f"within {lead.budget}"
        return f"The audit found no change {size} that can {verb}."
    images = "the other images" if lead.target else "the images that it had right"
    change = change_in_words(lead.report.norm, lead.eps) or f"a change of size {lead.budget}"
    return f"{change[0].upper()}{change[1:]} can {verb} on {_share(lead)} of {images}."


def _share(outcome: Outcome) -> str:
    """Put an attack success rate above zero into words."""
    if outcome.successes == outcome.exposed:
        return "all"
    percent = f"{outcome.success_rate:.0%}"
    return {"0%": "a few", "100%": "nearly all"}.get(percent, percent)


def _accuracy(lead: Outcome) -> str:
    count = len(lead.right)
    right = f"It is right on {lead.right.sum():,.0f} of the {count:,} images that were tested."
    if lead.is_random:
        right = (
            f"Its answers are partly random, so every figure here is an average. It is right "
            f"{lead.right.mean():.1%} of the time on the {count:,} images that were tested."
        )
    return f"{right} On more images like them, expect {interval_text(lead.right)}."


def _harm(lead: Outcome) -> str:
    if not lead.exposed:
        if lead.target:
            return f"Nothing more: every image is of {lead.target}, or is taken for it already."
        return "Nothing more: there is no right answer to spoil."
    if not lead.eps:
        if lead.is_measured:
            return "The attacks failed on every image, however much they changed it."
        return "This audit does not say, because its budget allowed no change."
    attacker = f"An attacker who knows the model, and may change each image by {lead.budget},"
    if lead.target:
        return (
            f"{attacker} makes it say {lead.target} for {lead.successes:,.0f} of the "
            f"{lead.exposed:,.0f} other images. That leaves out those that are of that class, or "
            "are taken for it already. Other wrong answers do not count."
        )
    left = f"{lead.safe_after.mean():.1%} of the time"
    if not lead.is_random:
        left = f"on {lead.safe_after.sum():,.0f} of the {len(lead.right):,} images"
    if not lead.safe_after.any():
        return f"{attacker} leaves it right on none of the images."
    return (
        f"{attacker} leaves it right {left}. On more images, expect "
        f"{interval_text(lead.safe_after)}. A better attack could leave less."
    )


def _other_figures(lead: Outcome, outcomes: Sequence[Outcome]) -> list[str]:
    sentences = []
    if isinstance(lead.report, AuditReport) and (theirs := lead.report.autoattack):
        sentences.append(
            f"The field's reference attack, AutoAttack, leaves {theirs['robust']:.1%}, and the two "
            f"together leave {theirs['robust_with_audit']:.1%}."
        )
    others = [outcome for outcome in outcomes if outcome.eps and outcome is not lead]
    sentences += [
        f"A typical image's smallest perturbation is {outcome.budget}: at that size, "
        f"{_share(outcome)} of the attacks succeed."
        for outcome in others
        if outcome.is_measured
    ]
    if others or (lead.is_measured and lead.eps):
        sentences.append("The curve below has other sizes of change.")
    elif isinstance(lead.report, AuditReport) and lead.report.is_broken:
        sentences.append(SEE_DISTANCES)
    return sentences


def _casts_doubt(lead: Outcome, warnings: list[PlainWarning]) -> bool:
    """Tell whether a warning bears on the verdict. No stronger attack can lower a zero."""
    doubts = {warning.doubt for warning in warnings}
    if not lead.right.any():
        return False
    return Doubt.SETUP in doubts or (Doubt.ATTACKS in doubts and lead.success_rate < _NEARLY_ALL)


def _next_step(lead: Outcome, warnings: list[PlainWarning]) -> str:
    if not lead.right.any():
        return "Check that the model, the images and their labels belong together."
    doubts = {warning.doubt for warning in warnings}
    if Doubt.SETUP in doubts:
        return "Settle the warnings below, and repeat the audit before anyone relies on it."
    first = ""
    if _casts_doubt(lead, warnings):
        first = (
            "Have a specialist try an attack that is made for this model, for the reason below. "
        )
    elif Doubt.UNKNOWN in doubts:
        first = "Read the warnings below. "
    return first + _advice(lead)


def _advice(lead: Outcome) -> str:
    hardening = "The command “gccs harden” trains it to resist, at some cost in accuracy."
    if not lead.exposed:
        return "Repeat the audit with images of other classes."
    if not lead.eps and not lead.is_measured:
        return "Repeat the audit with a budget above zero."
    if lead.is_measured:
        if not lead.successes:
            return "Check that the model's answer depends on the image at all."
        return (
            "Decide how large a change an attacker could slip past you, and read off the curve "
            f"what is left at that size. If that is too little, the model needs work. {hardening}"
        )
    if wipes_out(lead.report.norm, lead.eps, lead.report.image_shape):
        return "Repeat the audit with a smaller budget. No model can withstand this one."
    if lead.success_rate >= _NEARLY_ALL:
        return (
            "Do not rely on this model wherever someone could gain by making such a change. "
            + hardening
        )
    if lead.success_rate > _FEW:
        return f"Decide whether what is left is enough for the model's use. {hardening}"
    return (
        "The model holds up well at this budget, though a test is no proof. Check that a real "
        "attacker could change no more than this, and audit again whenever the model changes."
    )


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
        beyond=example_pair(distances) if distances and not summary.pair else None,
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
    title = "The accuracy left after each attack"
    return TextTable(title, columns_from(header, rows)) if rows else None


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
