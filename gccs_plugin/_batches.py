"""Labelled images as a user passes them, in checked batches."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from .arguments.checks import describe

LabelledImages = Iterable[Sequence[Tensor]] | tuple[Tensor, Tensor]

_BATCH_SIZE = 128


def batches_of(data: LabelledImages) -> Iterator[tuple[Tensor, Tensor]]:
    """Return (images, labels) batches from a DataLoader or from one pair of tensors."""
    if isinstance(data, tuple | list) and data and isinstance(data[0], Tensor):
        x, y = _checked_batch(data)
        return zip(x.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True)
    return map(_checked_batch, data)


def _checked_batch(batch: object) -> tuple[Tensor, Tensor]:
    found = describe(batch)
    if isinstance(batch, tuple | list):
        found = " and ".join(map(describe, batch))
        if len(batch) == 2 and all(isinstance(part, Tensor) for part in batch):
            x, y = batch
            if y.ndim == 1 and x.shape[:1] == y.shape:
                return x, y
    raise ValueError(
        "Pass a DataLoader of (images, labels) batches, or one such pair of tensors, "
        f"with one class index for each image; got {found}."
    )
