"""Explains each kind of warning to a reader who does not know the field."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ...measures import WarningRecord, first_of_each_kind


class Doubt(Enum):
    """Says what a warning calls into question. The gravest comes first."""

    SETUP = auto()  # Every figure.
    ATTACKS = auto()  # The robust accuracy, which may be too high.
    UNKNOWN = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class PlainWarning:
    doubt: Doubt
    title: str
    meaning: str
    records: tuple[WarningRecord, ...] = ()  # As the audit gave them.


_BY_KINDS = {
    ("constant prediction",): PlainWarning(
        Doubt.SETUP,
        "The model gives nearly every image the same answer",
        "It is hard to fool only because it ignores the image. Check its training and its input.",
    ),
    ("near chance",): PlainWarning(
        Doubt.SETUP,
        "The model does little better than guessing",
        "It may be untrained, or made for other images. Check its training and its input.",
    ),
    ("doubtful input", "not normalised", "narrow range"): PlainWarning(
        Doubt.SETUP,
        "The images may not reach the model as they should",
        "The figures may then say little about the model in real use. Prepare the images as in "
        "its training, and repeat the audit.",
    ),
    ("training split", "changed folder", "train-test overlap"): PlainWarning(
        Doubt.SETUP,
        "The model may have seen these images in training",
        "It would then look better than it is. Repeat the audit on images that are new to it.",
    ),
    ("repeated images",): PlainWarning(
        Doubt.SETUP,
        "Some pictures are in the data more than once",
        "That can make the model look better, or the figures surer, than they are. Remove the "
        "copies, and repeat the audit.",
    ),
    ("missing class", "sorted sample"): PlainWarning(
        Doubt.SETUP,
        "Some classes may be missing from the test",
        "The figures hold only for those that were tested. Repeat the audit with all of them.",
    ),
    (
        *("no gradient", "quantised", "wrong gradients"),
        *("rough gradients", "dead gradients", "unbounded eps"),
    ): PlainWarning(
        Doubt.ATTACKS,
        "The model hides the clues that attacks usually follow",
        "That hinders a test more than it hinders a determined attacker. The audit worked around "
        "it, but an attack that is made for this model may do more harm.",
    ),
    ("black box wins",): PlainWarning(
        Doubt.ATTACKS,
        "Indirect attacks did better than direct ones",
        "That is a sign of a defense that confuses the usual attacks without stopping them. An "
        "attack that is made for this model may do more harm.",
    ),
    ("several paths",): PlainWarning(
        Doubt.NOTHING,
        "The model takes different paths for different images",
        "An attacker can steer an image onto the weakest path, such as an early exit. The audit "
        "attacked the other paths too, so other tools may report a higher figure.",
    ),
    ("saturated softmax", "stock PGD misleads", "probabilities"): PlainWarning(
        Doubt.NOTHING,
        "Common tools may overrate this model",
        "Their attacks can fail on it where the audit's succeed. Quote the figure on this page.",
    ),
    ("abstentions",): PlainWarning(
        Doubt.NOTHING,
        "The model may decline to answer",
        "That counts as an error here, with or without an attack. An attacker who needs a wrong "
        "answer, and not just none, will succeed less often.",
    ),
    ("random outputs",): PlainWarning(
        Doubt.NOTHING,
        "The model does not always give an image the same output",
        "Read the figures as averages. An attacker who can try many times will do better.",
    ),
}
_BY_KIND = {kind: plain for kinds, plain in _BY_KINDS.items() for kind in kinds}


def plain_warnings(warnings: Iterable[WarningRecord]) -> list[PlainWarning]:
    """Return the warnings, gravest first, and join the kinds that mean the same to the reader."""
    found: dict[str, PlainWarning] = {}
    for warning in first_of_each_kind(warnings):
        title = warning.kind[:1].upper() + warning.kind[1:]
        other = PlainWarning(Doubt.UNKNOWN, title, warning.detail[:1].upper() + warning.detail[1:])
        plain = _BY_KIND.get(warning.kind, other)
        plain = found.get(plain.title, plain)
        found[plain.title] = replace(plain, records=(*plain.records, warning))
    return sorted(found.values(), key=lambda plain: plain.doubt.value)
