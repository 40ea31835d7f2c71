"""A few bytes for each image, which saving it again or resizing it hardly changes."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

# Checkpoints store these, so the layout and `sketch` are part of their format.
SKETCH = np.dtype([("phash", "u1", 8), ("luma", "u1", 64), ("chroma", "u1", 8), ("side", "u1")])
LEAST_SIDE = 8  # A smaller image has too few pixels to tell a copy from a neighbour.
MOST_NEIGHBOURS = 16

_CANDIDATE_BITS, _SAME_BITS = 16, 8  # Of the hash's 64.
_QUERY_BATCH = 4096


def sketch(pixels: np.ndarray) -> bytes:
    """Of H×W×3 bytes: ImageHash's pHash, an 8×8 thumbnail, 2×2 colours and the shorter side."""
    import imagehash  # Here, since it takes a while to import and built-in data never needs it.

    # In two steps, so that a tiny image is blurred as much as its enlarged copy.
    small = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR)
    thumbnail = small.resize((8, 8), Image.Resampling.BILINEAR).convert("YCbCr")
    parts = (
        np.packbits(imagehash.phash(small).hash),
        np.asarray(thumbnail)[..., 0],
        np.asarray(thumbnail.reduce(4))[..., 1:],
        np.uint8(min(*pixels.shape[:2], 255)),
    )
    return b"".join(part.tobytes() for part in parts)


def as_sketches(each: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(each), SKETCH)


def candidates(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Pairs of rows that may show one picture: for each of `these`, its nearest of `those`."""
    from scipy.spatial import KDTree

    rows, others = (np.flatnonzero(one["side"] >= LEAST_SIDE) for one in (these, those))
    pairs = [np.empty((0, 2), np.int64)]
    if not len(rows) or not len(others):
        return pairs[0]
    tree = KDTree(_coordinates(those[others]))
    # A root mean square of half the tolerance, over 64 values.
    radius = 4 * _tolerance(min(these["side"][rows].min(), those["side"][others].min()), True)
    for start in range(0, len(rows), _QUERY_BATCH):
        batch = rows[start : start + _QUERY_BATCH]
        distances, nearest = tree.query(
            _coordinates(these[batch]), MOST_NEIGHBOURS + 1, distance_upper_bound=radius
        )
        found = np.isfinite(distances)
        first, second = batch[found.nonzero()[0]], others[nearest[found]]
        is_near = _within(these[first], those[second], 3, _CANDIDATE_BITS)
        pairs.append(np.stack([first, second], axis=1)[is_near])
    return np.concatenate(pairs)


def look_alike(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Row by row. This decides where one image's pixels are not at hand."""
    difference = these["luma"].astype(np.float32) - those["luma"]
    tint = (these["chroma"].astype(np.float32) - those["chroma"]).reshape(-1, 4, 2).mean(axis=1)
    contrast = np.minimum(these["luma"].std(axis=1), those["luma"].std(axis=1))
    return (
        _within(these, those, 1, _SAME_BITS)
        & (np.abs(difference.mean(axis=1)) <= 0.6 + 0.8 * difference.std(axis=1))
        & (np.abs(tint).max(axis=1, initial=0) <= 1.5)
        & (1 + 4 * np.sqrt(np.square(difference).mean(axis=1)) < contrast)
    )


def _within(these: np.ndarray, those: np.ndarray, slack: float, bits: int) -> np.ndarray:
    sides = these["side"], those["side"]
    tolerance = slack * _tolerance(np.minimum(*sides), np.not_equal(*sides))
    luma, chroma = (
        np.abs(these[name].astype(np.float32) - those[name]) for name in ("luma", "chroma")
    )
    largest = np.maximum(luma.max(axis=1, initial=0), 1.5 * chroma.max(axis=1, initial=0))
    distance = np.unpackbits(these["phash"] ^ those["phash"], axis=1).sum(axis=1)
    # A smooth image has too few strong frequencies for a steady hash.
    differ_by_rounding = np.square(luma).mean(axis=1) <= 0.75
    return (largest <= tolerance) & ((distance <= bits) | differ_by_rounding)


def _tolerance(side: np.ndarray, is_resized: np.ndarray | bool) -> np.ndarray:
    """In levels of 255. Errors average out over the pixels behind each value of a thumbnail."""
    side = side.astype(np.float32)
    blur = np.where(is_resized, np.minimum(1800 / side**2, 9), 0)
    return 2.5 + 130 / side + blur


def _coordinates(sketches: np.ndarray) -> np.ndarray:
    """The lowest frequencies hold most of the variance, which a tree needs in few axes."""
    from scipy.fft import dctn

    luma = sketches["luma"].reshape(-1, 8, 8).astype(np.float32)
    lowest = dctn(luma, axes=(1, 2), norm="ortho")[:, :5, :5].reshape(len(luma), -1)
    return np.concatenate([lowest, sketches["chroma"]], axis=1)
