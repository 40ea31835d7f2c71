"""Writes the top of a page, which says in plain words what the figures mean."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...measures import accuracy_interval
from .gallery import ExamplePair
from .outcome import Outcome
from .plain_warnings import Doubt, PlainWarning
from .report import SEE_DISTANCES, AuditReport, twins_of
from .visibility import change_in_words, visibility, wipes_out

_NEARLY_ALL, _FEW = 0.9, 0.1  # These are attack success rates.


@dataclass(frozen=True)
class Conclusion:
    """Holds what the template macro `conclusion` shows."""

    headline: str
    figures: dict[str, str]  # Large numbers, by their captions.
    answers: dict[str, str]  # By their questions.
    twins: ExamplePair | None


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
    return Conclusion(headline, figures, answers, twins_of(lead.report))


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
