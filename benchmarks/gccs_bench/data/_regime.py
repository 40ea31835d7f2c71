"""Scarce, long-tailed or mislabelled training images, drawn from a plentiful set."""

from dataclasses import dataclass, replace

import torch

from ._dataset import Split


@dataclass(frozen=True)
class Regime:
    imbalance: float = 1  # The first class's images over the last one's.
    wrong_labels: float = 0  # A share of the images.
    resample: bool = False  # Whether each seed draws its own.

    def __post_init__(self) -> None:
        if self.imbalance < 1:
            raise ValueError(
                f"--imbalance is the commonest class's size over the rarest one's, so at least 1; "
                f"got {self.imbalance:g}."
            )
        if not 0 <= self.wrong_labels < 1:
            raise ValueError(f"--wrong-labels is a share below 1; got {self.wrong_labels:g}.")

    def draw(self, pool: Split, count: int | None, classes: int, seed: int) -> Split:
        seed = seed if self.resample else 0
        if self.imbalance > 1:
            pool = _long_tail(pool.sample(None, seed), count, classes, self.imbalance)
        elif count is not None:
            pool = pool.sample(count, seed)
        return _mislabelled(pool, self.wrong_labels, classes, seed) if self.wrong_labels else pool


def _long_tail(pool: Split, count: int | None, classes: int, ratio: float) -> Split:
    """Sizes fall geometrically in the order of the classes, as in Cui et al. (2019)."""
    shares = ratio ** -torch.linspace(0, 1, classes, dtype=torch.float64)
    shares /= shares.sum()
    most = float((pool.labels.bincount(minlength=classes) / shares).min())
    sizes = (shares * min(most, count or most)).round().long()
    if not sizes.all():
        raise ValueError(
            f"--imbalance {ratio:g} leaves a class with no image. Lower it, or train on more."
        )
    rows = [(pool.labels == label).nonzero()[:size, 0] for label, size in enumerate(sizes)]
    return pool[torch.cat(rows)]


def _mislabelled(images: Split, share: float, classes: int, seed: int) -> Split:
    """Each wrong label is drawn evenly from the other classes."""
    generator = torch.Generator().manual_seed(seed + 1)  # Not the stream that sampled them.
    rows = torch.randperm(len(images), generator=generator)[: round(share * len(images))]
    shifts = torch.randint(1, classes, rows.shape, generator=generator)
    return replace(images, labels=images.labels.index_add(0, rows, shifts) % classes)
