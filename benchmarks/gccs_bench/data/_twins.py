"""Which images show one picture: with the same pixels, saved again, or resized.

Sketches propose pairs, and their pixels decide.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..rendering import track
from ._sketches import MOST_NEIGHBOURS, candidates

_FILTERS = (
    Image.Resampling.BICUBIC,
    Image.Resampling.BILINEAR,
    Image.Resampling.NEAREST,
    Image.Resampling.BOX,
)
_MOST_LUMA_ERROR, _MOST_CHROMA_ERROR = 15, 24  # Local means, in levels of 255.
_ROUNDING = (0.75, 1.25, 1.25)  # Of the mean luma and chroma. Codecs keep colour more coarsely.
_LARGEST_COMPARED = (512, 512)
_REMEMBERED = 32
_remembered: dict[bytes, np.ndarray] = {}  # Each of a table's trials splits the same images.


class _Picture(NamedTuple):
    image: Image.Image  # In YCbCr.
    stored_size: tuple[int, int]


def first_equal(digests: Sequence[bytes]) -> np.ndarray:
    """For each image, the first that has the same pixels."""
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(one, at) for at, one in enumerate(digests)], np.int64)


def first_twin(
    digests: Sequence[bytes], sketches: np.ndarray, pixels: Callable[[int], np.ndarray]
) -> np.ndarray:
    """For each image, the first that shows the same picture. `pixels` reads one as H×W×3."""
    key = hashlib.sha256(b"".join(digests) + sketches.tobytes()).digest()
    if key not in _remembered:
        if len(_remembered) >= _REMEMBERED:
            del _remembered[next(iter(_remembered))]
        rows, places = np.unique(first_equal(digests), return_inverse=True)
        first = _grouped(sketches[rows], lambda at: pixels(int(rows[at])))
        _remembered[key] = rows[first][places]
    return _remembered[key].copy()


def _grouped(sketches: np.ndarray, pixels: Callable[[int], np.ndarray]) -> np.ndarray:
    from scipy.cluster.hierarchy import DisjointSet

    @lru_cache(2 * MOST_NEIGHBOURS)
    def picture(at: int) -> _Picture:
        image = Image.fromarray(pixels(at)).convert("YCbCr")
        size = image.size
        image.thumbnail(_LARGEST_COMPARED, reducing_gap=None)
        return _Picture(image, size)

    pairs = np.unique(np.sort(candidates(sketches, sketches), axis=1), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    groups = DisjointSet(np.unique(pairs).tolist())
    for one, other in track(pairs.tolist(), "Comparing"):
        if not groups.connected(one, other) and _same_picture(picture(one), picture(other)):
            groups.merge(one, other)
    first = np.arange(len(sketches))
    for group in groups.subsets():
        # So many are no copies, but a kind of image whose members differ little.
        if len(group) <= MOST_NEIGHBOURS:
            first[list(group)] = min(group)
    return first


def _same_picture(one: _Picture, other: _Picture) -> bool:
    if one.stored_size == other.stored_size:
        return _differ_as_copies(one.image, other.image, 3 if min(one.image.size) < 64 else 5)
    small, large = sorted((one.image, other.image), key=lambda image: image.width * image.height)
    window = max(3, min(small.size) // 12)  # Libraries resize in many ways, and some alias.
    return any(
        _differ_as_copies(source.resize(target.size, how), target, window)
        for source, target in ((large, small), (small, large))
        for how in _FILTERS
    )


def _differ_as_copies(one: Image.Image, other: Image.Image, window: int) -> bool:
    """Compression leaves a faint, fine error wherever there is detail. An edit does not."""
    from scipy.ndimage import uniform_filter

    first, second = (np.asarray(image).astype(np.float32) for image in (one, other))
    lumas, difference = (first[..., 0], second[..., 0]), first - second
    error = difference[..., 0]
    local = np.abs(uniform_filter(error, window)).max()
    if local > min(_MOST_LUMA_ERROR, min(one.size) + 1):  # Tiny images lie closer together.
        return False
    peak, spread = np.abs(error).max(), error.std()
    detail = np.minimum(*(np.abs(luma - uniform_filter(luma, 3)) for luma in lumas))
    usual = (np.abs(error) * detail).sum() / max(detail.sum(), 1)
    chroma = np.abs(uniform_filter(difference[..., 1:], (window + 4, window + 4, 1))).max()
    is_faint = 2.5 * spread < min(luma.std() for luma in lumas)
    is_fine = local <= 2.5 + peak / 2
    is_everywhere = peak <= 8 + 16 * usual
    has_same_colours = chroma <= min(_MOST_CHROMA_ERROR, 4 + 8 * spread)
    is_like_noise = is_faint and is_fine and is_everywhere and _is_unbiased(difference)
    return bool(is_like_noise and has_same_colours)


def _is_unbiased(difference: np.ndarray) -> bool:
    """Errors go both ways, but for rounding and clipping. A change of shade goes one way."""
    values = difference.reshape(-1, 3)
    bias, size = np.abs(values.mean(axis=0)), np.abs(values).mean(axis=0)
    is_rounding = (bias <= _ROUNDING) & (np.abs(values).max(axis=0) <= 3 + 6 * size)
    is_clipping = bias <= np.minimum(0.8 * size, values.std(axis=0) / 3 + _ROUNDING)
    return bool((is_rounding | is_clipping).all())
