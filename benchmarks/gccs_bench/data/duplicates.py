"""Finding duplicates: images that have the same pixels, or that were resized or saved again.

Images with different labels are never duplicates, and lossless images of one size are duplicates
only if their pixels are equal. Among all other pairs, sketches find the candidates, and a
comparison of their pixels decides.

A sketch is an image's perceptual hash (pHash) with an 8×8 thumbnail. The thumbnail shows the image,
so a sketch must never be written into a model's file.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gccs_plugin._support.preprocessing import Size

from ..rendering.progress import track

# Sketch files store these, so the layout and `sketch` are part of their format.
SKETCH = np.dtype([("phash", "u1", 8), ("luma", "u1", 64), ("chroma", "u1", 8), ("side", "u1")])
LEAST_SIDE = 8  # A smaller image has too few pixels to tell a copy from a neighbour.
# Each image is compared with this many others. More would find larger sets of copies, more slowly.
MOST_NEIGHBOURS = 16

# This many of the hash's 64 bits may differ in a candidate, and in a match by sketches alone.
# Higher limits find more heavily edited copies, and confuse more distinct images.
_CANDIDATE_BITS, _SAME_BITS = 16, 8
_QUERY_BATCH = 256
# Each row is one of the lowest frequencies of a discrete cosine transform. The second matrix has
# rows of unit length, so that it keeps distances.
_EIGHT_OF_32 = np.cos(np.pi / 32 * np.outer(np.arange(8), np.arange(32) + 0.5))
_FIVE_OF_8 = np.cos(np.pi / 8 * np.outer(np.arange(5), np.arange(8) + 0.5))
_FIVE_OF_8 /= np.linalg.norm(_FIVE_OF_8, axis=1, keepdims=True)


def sketch(pixels: np.ndarray) -> bytes:
    """Return the pHash, 8×8 thumbnail, 2×2 colours and shorter side of H×W×3 bytes."""
    # With two steps of resizing, a tiny image is blurred as much as its enlarged copy.
    small = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR)
    thumbnail = small.resize((8, 8), Image.Resampling.BILINEAR).convert("YCbCr")
    grey = np.asarray(small.convert("L"))
    frequencies = (_EIGHT_OF_32 @ grey @ _EIGHT_OF_32.T).round(6).ravel()
    parts = (
        np.packbits(frequencies > np.sort(frequencies)[31]),  # That is, above their median.
        np.asarray(thumbnail)[..., 0],
        np.asarray(thumbnail.reduce(4))[..., 1:],
        np.uint8(min(*pixels.shape[:2], 255)),
    )
    return b"".join(part.tobytes() for part in parts)


def as_sketches(each: Iterable[bytes]) -> np.ndarray:
    """Join the bytes of several sketches into one array of the type `SKETCH`."""
    return np.frombuffer(b"".join(each), SKETCH)


def candidates(
    these: np.ndarray, those: np.ndarray, these_labels: np.ndarray, those_labels: np.ndarray
) -> np.ndarray:
    """Return the pairs of rows that have one label and may show one picture, nearest first."""
    found = [(np.empty((0, 2), np.int64), np.empty(0, np.float32))]
    for label in np.intersect1d(these_labels, those_labels):
        rows = np.flatnonzero((these_labels == label) & (these["side"] >= LEAST_SIDE))
        others = np.flatnonzero((those_labels == label) & (those["side"] >= LEAST_SIDE))
        if len(rows) and len(others):
            found += _neighbours(these, rows, those, others)
    pairs, distances = map(np.concatenate, zip(*found, strict=True))
    return pairs[distances.argsort(kind="stable")]


def _neighbours(
    these: np.ndarray, rows: np.ndarray, those: np.ndarray, others: np.ndarray
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """Yield pairs of `rows` with their nearest `others`, and the distances of those pairs."""
    # Over 64 values, this is a root mean square of half the tolerance.
    side = min(these["side"][rows].min(), those["side"][others].min())
    radius = 4 * _tolerance(side, is_resized=True)
    # Within the radius, the mean brightness differs by an eighth of it at most.
    rows, brightness = _by_brightness(these, rows)
    others, their_brightness = _by_brightness(those, others)
    starts = their_brightness.searchsorted(brightness - radius / 8, "left")
    ends = their_brightness.searchsorted(brightness + radius / 8, "right")
    points, their_points = _points(these[rows]), _points(those[others])
    for first in range(0, len(rows), _QUERY_BATCH):
        batch = slice(first, first + _QUERY_BATCH)
        window = slice(starts[batch][0], ends[batch][-1])
        between = torch.cdist(points[batch], their_points[window])
        count = min(MOST_NEIGHBOURS + 1, between.shape[1])
        distances, nearest = (part.numpy() for part in between.topk(count, largest=False))
        is_found = distances <= radius
        row, other = rows[batch][is_found.nonzero()[0]], others[window][nearest[is_found]]
        is_near = _within(these[row], those[other], 3, _CANDIDATE_BITS)
        yield np.stack([row, other], axis=1)[is_near], distances[is_found][is_near]


def _by_brightness(sketches: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    brightness = sketches["luma"][rows].mean(axis=1)
    return rows[brightness.argsort(kind="stable")], np.sort(brightness)


def _points(sketches: np.ndarray) -> Tensor:
    """Return each thumbnail's colours and lowest frequencies, which aliasing changes least."""
    lowest = _FIVE_OF_8 @ (sketches["luma"].reshape(-1, 8, 8) - 128.0) @ _FIVE_OF_8.T
    values = np.concatenate([lowest.reshape(-1, 25), sketches["chroma"] - 128.0], axis=1)
    return torch.from_numpy(values).float()


def look_alike(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Return whether each pair of sketches shows one picture, judged by the sketches alone.

    It is used where the pixels of one of the two images are not available.
    """
    difference = these["luma"].astype(np.float32) - those["luma"]
    contrast = np.minimum(these["luma"].std(axis=1), those["luma"].std(axis=1))
    is_faint = 1 + 4 * np.sqrt(np.square(difference).mean(axis=1)) < contrast
    return _within(these, those, 1, _SAME_BITS) & is_faint


def _within(these: np.ndarray, those: np.ndarray, slack: float, bits: int) -> np.ndarray:
    """Return whether each pair's thumbnails and hashes are close.

    `slack` scales the tolerance on the thumbnails, and `bits` of the hashes may differ.
    """
    sides = these["side"], those["side"]
    tolerance = slack * _tolerance(np.minimum(*sides), is_resized=np.not_equal(*sides))
    luma, chroma = (
        np.abs(these[name].astype(np.float32) - those[name]) for name in ("luma", "chroma")
    )
    largest = np.maximum(luma.max(axis=1, initial=0), 1.5 * chroma.max(axis=1, initial=0))
    distance = np.unpackbits(these["phash"] ^ those["phash"], axis=1).sum(axis=1)
    # A smooth image has too few strong frequencies for a steady hash.
    differ_by_rounding = np.square(luma).mean(axis=1) <= 0.75
    return (largest <= tolerance) & ((distance <= bits) | differ_by_rounding)


def _tolerance(side: np.ndarray, *, is_resized: np.ndarray | bool) -> np.ndarray:
    """Return how many levels of 255 a thumbnail may change. Errors average out in large images."""
    side = side.astype(np.float32)
    blur = np.where(is_resized, np.minimum(1800 / side**2, 9), 0)
    return 2.5 + 130 / side + blur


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
