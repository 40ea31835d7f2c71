"""Hardening's report.html, which has the conclusion, the classes, the warnings and an appendix."""

from gccs_plugin import __version__

from ..auditing import Conclusion, change_in_words, plain_warnings, twins_of, visibility
from ..measures import accuracy_interval
from ..rendering import page
from ._record import Change
from ._report import HardeningReport

_CLASSES_SHOWN = 10


def hardening_page(report: HardeningReport, figure: bytes) -> bytes:
    audits = [report.after, report.before] if report.after else [report.before]
    return page(
        "hardening",
        report=report,
        summary=_conclusion(report),
        classes=report._by_loss(),
        most=_CLASSES_SHOWN,
        warnings=plain_warnings(warning for audit in audits for warning in audit.warnings),
        test_table=report._test_table(),
        trade_off=report._trade_off(),
        figure=figure,
        facts=_facts(report),
    )


def _conclusion(report: HardeningReport) -> Conclusion:
    before, clean, robust = report.before, report.clean, report.worst_case
    change = change_in_words(before.norm, before.eps) or f"a change of size {report._budget}"
    seen = visibility(before.norm, before.eps, before.adversarial.shape[1:])
    if report.after is None or clean is None or robust is None:
        return _without_a_model(report, seen)
    headline = (
        f"Against {change}, the hardened model is right on {robust.after:.0%} of the images, where "
        f"the original one was right on {robust.before:.0%}."
    )
    if report.warnings or report.after.warnings:
        headline += " Read the warnings before you rely on this."
    twins = twins_of(report.after)
    still = " The pair above is one on which it is still fooled." if twins else ""
    low, high = accuracy_interval(report.after.survived.numpy())
    answers = {
        "What was gained?": (
            f"An attacker who knows the model may change each image by {report._budget}. Under "
            f"that attack, its accuracy {_moved(robust)}. This is its robust accuracy. On more "
            f"images, expect {low:.1%} to {high:.1%}. A better attack could leave less.{still}"
        ),
        "What did it cost?": _cost(report, clean),
        "How visible is the change?": seen,
        "What should be done next?": _next_step(report, robust),
    }
    figures = {
        f"accuracy with no attack, from {clean.before:.1%}": f"{clean.after:.1%}",
        f"under attack at {report._budget}, from {robust.before:.1%}": f"{robust.after:.1%}",
    }
    return Conclusion(headline, figures, answers, twins)


def _without_a_model(report: HardeningReport, seen: str) -> Conclusion:
    before = report.before
    figures = {
        "accuracy of the original model with no attack": f"{before.clean:.1%}",
        f"under attack, at {report._budget}": f"{before.robust:.1%}",
    }
    if not report.selection.candidates:
        advice = {"What should be done next?": "Harden it again with a lower learning rate."}
        return Conclusion(f"Hardening failed: {report.failure}.", figures, advice, None)
    answers = {
        "Why is there no new model?": (
            f"Hardening was allowed to give up {report._limit} of accuracy on ordinary images, "
            "both in total and as an average of the classes. Every version that it tried either "
            "lost more than that or was no harder to fool."
        ),
        "How visible is the change?": seen,
        "What should be done next?": (
            "Keep the original model. The appendix shows what a larger loss of accuracy would buy. "
            "More training images, or a smaller change to defend against, may also help."
        ),
    }
    headline = f"Hardening found no better model within its limit of {report._limit} of accuracy."
    return Conclusion(headline, figures, answers, twins_of(before))


def _moved(accuracy: Change) -> str:
    verb = "rose" if accuracy.after > accuracy.before else "fell"
    moved = f"{verb} from {accuracy.before:.1%} to {accuracy.after:.1%}"
    if accuracy.after == accuracy.before:
        return f"stayed at {accuracy.after:.1%} on {accuracy.images:,} images"
    low, high = accuracy.change.interval
    luck = ", which may be chance" if low <= 0 <= high else ""
    return f"{moved} on {accuracy.images:,} images{luck}"


def _cost(report: HardeningReport, clean: Change) -> str:
    sentences, hardest_hit = (
        [f"With no attack, its accuracy {_moved(clean)}."],
        report._by_loss()[0],
    )
    if hardest_hit.clean.after < hardest_hit.clean.before:
        sentences.append(
            f"The class that lost most is “{hardest_hit.name}”, which {_moved(hardest_hit.clean)}."
        )
    else:
        sentences.append("No class lost any.")
    if count := len(report.dropped):
        sentences.append(f"As was asked, it never gives {count:,} of its former classes again.")
    return " ".join(sentences)


def _next_step(report: HardeningReport, robust: Change) -> str:
    if robust.change.difference <= 0:
        return "Keep the original model, since these images show no gain."
    if robust.change.interval[0] <= 0:
        return (
            "Test on more images before you replace the original model, since the gain is unsure."
        )
    return (
        "Decide whether what is left under attack is enough for the model's use. The new model "
        "takes the same input as the original one, so it can replace that as it is."
    )


def _facts(report: HardeningReport) -> dict[str, object]:
    given, written = report.before.provenance, report.after and report.after.provenance
    facts = {
        "Original model": report.name,
        "Its SHA-256": given and given.weights_sha256,
        "Hardened model": ", ".join(report.files) or None,
        "SHA-256 of what was audited": written and written.weights_sha256,
        "Dropped classes": ", ".join(report.dropped) or None,
        "Data": given and given.dataset,
        "Training images": f"{report.settings['training_images']:,}",
        "Effort": given and given.effort,
        "Seed": report.settings["seed"],
        "Written by": f"gccs-plugin {__version__}",
    }
    return {name: value for name, value in facts.items() if value is not None}
