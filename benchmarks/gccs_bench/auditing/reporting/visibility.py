"""Says how much a budget lets an attacker change, and whether a person would see it."""

import math
from collections.abc import Sequence

from gccs_plugin.threat_models.norms import NORMS

from ...measures import LEVELS

# What noise is called and how it looks, up to each size in levels of a byte: rules of thumb.
_NOISE = {
    4.5: ("an almost invisible change", "all but invisible"),
    10.5: ("a faint change", "at most a faint grain, which is easy to miss"),
    32.5: ("a slight but visible change", "visible as grain on a close look"),
    LEVELS / 2: ("an obvious change", "obvious noise"),
    math.inf: ("a drastic change", "enough to wipe the picture out"),
}
_FEW, _MANY = 0.02, 0.25  # Shares of an image's pixels.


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
