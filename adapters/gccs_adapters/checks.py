"""Checks on what goes into an attack and what comes out."""

import torch
from torch import Tensor

from gccs_plugin.common.checks import check_class_indices, describe


def checked_images(x: Tensor) -> Tensor:
    """`x` as contiguous float32, on its own device."""
    if not isinstance(x, Tensor) or x.ndim != 4:
        raise ValueError(f"Images must be one N×C×H×W tensor; got {describe(x)}.")
    if x.numel() == 0:
        raise ValueError(f"The batch is empty: there is no image in {describe(x)}.")
    if not x.is_floating_point():
        raise ValueError(f"Images must be floats in [0, 1]; got {x.dtype}. Divide bytes by 255.")
    low, high = (float(bound) for bound in x.detach().aminmax())
    if not 0 <= low <= high <= 1:
        raise ValueError(
            f"Images must lie in [0, 1]; these run from {low:.8g} to {high:.8g}. Normalisation "
            "belongs inside the model, as with wrap(..., normalize=(mean, std))."
        )
    return x.detach().float().contiguous()


def checked_labels(y: Tensor, count: int, num_classes: int, name: str = "Labels") -> Tensor:
    labels = torch.as_tensor(y)
    if labels.shape != (count,):
        raise ValueError(
            f"{name} must be {count} class indices, one for each image; got {describe(labels)}."
        )
    check_class_indices(labels, num_classes, name)
    return labels.detach().long().clone()


def check_finite(z: Tensor, what: str) -> None:
    if not z.isfinite().all():
        raise ValueError(
            f"The model's outputs are NaN or infinite on {what}, so it makes no prediction there."
        )
