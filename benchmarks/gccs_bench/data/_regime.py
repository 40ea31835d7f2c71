"""Scarce, long-tailed or mislabelled training images, drawn from a plentiful set."""

from dataclasses import replace

import torch

from ..experiment import Regime
from ._dataset import Split


def draw_training_images(pool: Split, regime: Regime, classes: int, seed: int) -> Split:
    seed = seed if regime.resample else 0
    if regime.imbalance > 1:
        pool = _long_tail(pool.sample(None, seed), regime.train_images, classes, regime.imbalance)
    elif regime.train_images is not None:
        pool = pool.sample(regime.train_images, seed)
    return _mislabelled(pool, regime.wrong_labels, classes, seed) if regime.wrong_labels else pool


def _long_tail(pool: Split, count: int | None, classes: int, ratio: float) -> Split:
    """Draw classes whose sizes fall geometrically in their order, as in Cui et al. (2019)."""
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
    """Give a share of the images a wrong label, drawn evenly from the other classes."""
    generator = torch.Generator().manual_seed(seed + 1)  # Not the stream that sampled them.
    rows = torch.randperm(len(images), generator=generator)[: round(share * len(images))]
    shifts = torch.randint(1, classes, rows.shape, generator=generator)
    return replace(images, labels=images.labels.index_add(0, rows, shifts) % classes)
