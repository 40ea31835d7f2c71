"""Finding duplicates: images that have the same pixels, or were saved again or resized.

Images with different labels are never duplicates, and lossless images of one size are duplicates
only if their pixels are equal. For all other pairs, sketches propose and the pixels decide.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from gccs_plugin.preprocessing.steps import Size

from ..rendering import track
from ._sketches import MOST_NEIGHBOURS, candidates

_FILTERS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.BILINEAR,
    Image.Resampling.NEAREST,
    Image.Resampling.BOX,
)
# These bound a local mean of the error, in levels of 255. Higher ones find more heavily compressed
# copies, and merge more distinct images.
_MOST_LUMA_ERROR, _MOST_CHROMA_ERROR = 15, 24
_FULL_CONTRAST = 64  # Below this standard deviation, the bound shrinks with the contrast.
_LARGEST_COMPARED = (512, 512)
# A command splits the same images many times, and should decode each pair only once.
_verdicts: dict[tuple[bytes, bytes], bool] = {}


class _Picture(NamedTuple):
    image: Image.Image  # In YCbCr.
    stored_size: tuple[int, int]


def first_near_duplicates(
    sketches: np.ndarray,
    labels: np.ndarray,
    digests: Sequence[bytes],
    lossless_sizes: Sequence[Size | None],
    read_pixels: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Return, for each of these unequal images, the first row that shows the same picture."""

    @lru_cache(2 * MOST_NEIGHBOURS)
    def picture(row: int) -> _Picture:
        image = Image.fromarray(read_pixels(row)).convert("YCbCr")
        size = image.size
        image.thumbnail(_LARGEST_COMPARED, reducing_gap=None)
        return _Picture(image, size)

    def sizes_in(group: list[int]) -> set[Size]:
        return set(filter(None, (lossless_sizes[row] for row in group)))

    pairs = np.sort(candidates(sketches, sketches, labels, labels), axis=1)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    groups = [[row] for row in range(len(labels))]
    for row, other in track(list(dict.fromkeys(map(tuple, pairs.tolist()))), "Comparing images"):
        small, large = sorted((groups[row], groups[other]), key=len)
        # A JPEG that resembles two distinct lossless images must not join them either.
        if small is large or any(size in sizes_in(large) for size in sizes_in(small)):
            continue
        if (key := (digests[row], digests[other])) not in _verdicts:
            _verdicts[key] = _same_picture(picture(row), picture(other))
        if _verdicts[key]:
            large += small
            for member in small:
                groups[member] = large
    # A larger group is no set of copies, but a kind of image whose members differ little.
    firsts = [
        min(group) if len(group) <= MOST_NEIGHBOURS else row for row, group in enumerate(groups)
    ]
    return np.array(firsts, np.int64)


def _same_picture(picture: _Picture, other: _Picture) -> bool:
    """Return whether two pictures differ only as compression or resizing would make them."""
    if picture.stored_size == other.stored_size:
        return _differ_as_copies(
            picture.image, other.image, 3 if min(picture.image.size) < 64 else 5
        )
    small, large = sorted(
        (picture.image, other.image), key=lambda image: image.width * image.height
    )
    window = max(3, min(small.size) // 12)  # Libraries resize in many ways, and some alias.
    return any(
        _differ_as_copies(source.resize(target.size, how), target, window)
        for source, target in ((large, small), (small, large))
        for how in _FILTERS
    )


def _differ_as_copies(image: Image.Image, other: Image.Image, window: int) -> bool:
    """Return whether the difference is faint and follows the detail, as compression's does."""
    from scipy.ndimage import uniform_filter  # It is slow to import, and most data has no pairs.

    first, second = np.asarray(image, np.float32), np.asarray(other, np.float32)
    lumas, difference = (first[..., 0], second[..., 0]), first - second
    error, contrast = difference[..., 0], min(luma.std() for luma in lumas)
    # Distinct images lie closer together if they are tiny or have little contrast.
    most_error = min(_MOST_LUMA_ERROR, (min(image.size) + 1) * min(1, contrast / _FULL_CONTRAST))
    local_error, peak_error = np.abs(uniform_filter(error, window)).max(), np.abs(error).max()
    if local_error > most_error or 2.5 * error.std() >= contrast:
        return False
    detail = np.minimum(*(np.abs(luma - uniform_filter(luma, 3)) for luma in lumas))
    usual_error = (np.abs(error) * detail).sum() / max(detail.sum(), 1)
    has_scratch = peak_error > 8 + 16 * usual_error
    has_patch = local_error > 2.5 + peak_error / 2
    chroma = np.abs(uniform_filter(difference[..., 1:], (window + 4, window + 4, 1))).max()
    has_stain = chroma > min(_MOST_CHROMA_ERROR, 4 + 8 * error.std())
    return not (has_scratch or has_patch or has_stain)
