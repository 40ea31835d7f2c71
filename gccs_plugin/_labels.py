"""Hard, smoothed and soft labels, checked and brought to one form."""

import torch
from torch import Tensor

from .arguments.checks import check_class_indices, describe
from .torch_guards.devices import assert_later

# This is wide enough for probabilities that were rounded to bfloat16.
_SUM_TOLERANCE = 0.02
_NOT_PROBABILITIES = (
    "Each row of soft labels must be non-negative and sum to 1. A sample has one centre, so "
    "multi-label targets have no meaning for GCCSLoss."
)


def check_batch(z: Tensor, labels: Tensor, ignore_index: int) -> None:
    """Raise a ValueError unless `z` and `labels` are a batch that the loss can take."""
    if not isinstance(z, Tensor) or z.ndim != 2 or not z.is_floating_point():
        raise ValueError(
            f"GCCSLoss takes one float (N, D) tensor of outputs; got {describe(z)}. Its statistics "
            "are per class over a batch, so reshape per-pixel outputs to one row for each pixel."
        )
    size, classes = z.shape
    if size == 0:
        raise ValueError("The batch is empty: GCCSLoss needs at least one sample.")
    if classes < 2:
        raise ValueError(f"GCCSLoss needs at least 2 classes, one output each; got {classes}.")
    if not isinstance(labels, Tensor) or labels.shape not in ((size,), (size, classes)):
        raise ValueError(
            f"Labels must be a tensor of {size} class indices or of {size}×{classes} "
            f"probabilities; got {describe(labels)}."
        )
    if labels.ndim == 1 and (labels.is_floating_point() or labels.dtype == torch.bool):
        raise ValueError(f"Labels must be integer class indices; got {labels.dtype}.")
    if torch.compiler.is_compiling():
        return  # Branching on values would break the graph; `to_probabilities` covers this.
    if not labels.is_cpu:
        outside = f"Labels must be class indices from 0 to {classes - 1}."
        message = outside if labels.ndim == 1 else _NOT_PROBABILITIES
        assert_later(_are_valid(labels, classes, ignore_index), message)
    elif labels.ndim == 1:
        check_class_indices(labels[labels.long() != ignore_index], classes)
    elif not _are_valid(labels, classes, ignore_index).all():
        raise ValueError(_NOT_PROBABILITIES)


def to_probabilities(z: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Return a row of class probabilities for each label: zeros if ignored, NaN if invalid."""
    rows = labels
    if labels.ndim == 1:
        column = labels.long()[:, None]
        rows = (column == torch.arange(z.shape[1], device=z.device)) & (column != ignore_index)
    valid = _are_valid(labels, z.shape[1], ignore_index)
    return rows.to(z.dtype).masked_fill(~valid[:, None], torch.nan)


def _are_valid(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    if labels.ndim == 1:
        indices = labels.long()
        return (indices == ignore_index) | ((indices >= 0) & (indices < classes))
    total = labels.sum(dim=1, dtype=torch.float32)
    return (labels.amin(dim=1) >= 0) & ((total - 1).abs() <= _SUM_TOLERANCE)
