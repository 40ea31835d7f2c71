"""Explaining warnings and budgets to a reader who does not know the field."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from gccs_plugin.adversarial.norms import NORMS

from ..measures import LEVELS, WarningRecord, first_of_each_kind


class Doubt(Enum):
    """Says what a warning calls into question. The gravest comes first."""

    SETUP = auto()  # Every figure may be wrong.
    ATTACKS = auto()  # The robust accuracy may be too high.
    UNKNOWN = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class PlainWarning:
    """Explains one or more of the audit's warnings in everyday words."""

    doubt: Doubt
    title: str
    meaning: str
    records: tuple[WarningRecord, ...] = ()  # These are the audit's own warnings behind it.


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


# These rules of thumb name and describe noise of up to each size, on a scale from 0 to 255.
_NOISE = {
    4.5: ("an almost invisible change", "all but invisible"),
    10.5: ("a faint change", "at most a faint grain, which is easy to miss"),
    32.5: ("a slight but visible change", "visible as grain on a close look"),
    LEVELS / 2: ("an obvious change", "obvious noise"),
    math.inf: ("a drastic change", "enough to wipe the picture out"),
}
_FEW, _MANY = 0.02, 0.25  # The words for an L0 change switch at these shares of the pixels.


def change_in_words(norm: str, eps: float) -> str | None:
    """Return words such as "a faint change", or None in L1 and L2, where a size cannot tell."""
    measure = NORMS[norm]()
    if math.isinf(measure.order):
        return _noise(eps)[0]
    if measure.is_whole:
        return "a change to one pixel" if eps == 1 else f"a change to at most {eps:,.0f} pixels"
    return None


def visibility(norm: str, eps: float, shape: Sequence[int]) -> str:
    """Describe a change of size `eps` to images of this C×H×W shape, which may be unknown.

    Only L∞ limits every pixel. In the other norms a change can be thin and wide or strong and
    narrow, so both ends are given.
    """
    measure = NORMS[norm]()
    if not eps:
        return "The images are not changed at all."
    if math.isinf(measure.order):
        return (
            f"Such a change is {_noise(eps)[1]}. No pixel moves by more than {_levels(eps)} of the "
            f"{LEVELS} steps from black to white."
        )
    if not shape:
        return "That depends on the size of the images, which this audit did not record."
    values, pixels = math.prod(shape), math.prod(shape[1:])
    if measure.is_whole:
        count = min(round(eps), pixels)
        return (
            f"Up to {count:,} of an image's {pixels:,} pixels may change, by any amount. "
            f"That can show as {_specks(count, pixels)}."
        )
    even = min(1.0, eps / measure.diameter(values))
    spread = (
        f"Spread over the whole image, such a change is {_noise(even)[1]}: each pixel moves by "
        f"{_levels(even)} of the {LEVELS} steps from black to white."
    )
    if eps < 1:
        return f"{spread} Spent on a single pixel, it moves that by {_levels(eps)} steps."
    count = min(int(eps**measure.order), pixels)
    gathered = (
        f"Spent on few pixels, the budget can change {count:,} of the {pixels:,} by the full "
        f"range, which shows as {_specks(count, pixels)}."
    )
    # An attack in a sparse norm does spend it on few pixels, so that comes first.
    return f"{gathered} {spread}" if measure.is_sparse else f"{spread} {gathered}"


def wipes_out(norm: str, eps: float, shape: Sequence[int]) -> bool:
    """Tell whether the budget can turn every image the same grey, which no model withstands."""
    measure = NORMS[norm]()
    if measure.is_whole:
        return bool(shape) and eps >= math.prod(shape)
    is_known = bool(shape) or math.isinf(measure.order)
    return is_known and eps >= measure.diameter(math.prod(shape)) / 2


def _noise(step: float) -> tuple[str, str]:
    return next(words for limit, words in _NOISE.items() if step * LEVELS < limit)


def _levels(step: float) -> str:
    return f"{float(f'{step * LEVELS:.3g}'):g}"


def _specks(count: int, pixels: int) -> str:
    if count == 1:
        return "one speck"
    if count > _MANY * pixels:
        return "damage to much of the picture"
    return "scattered specks" if count <= _FEW * pixels else "obvious speckles"
