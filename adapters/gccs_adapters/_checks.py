"""Checks on what goes into an attack and what comes out."""

import torch
from torch import Tensor

from gccs_plugin._checks import check_choice, check_class_indices, check_number, describe

NORMS = ("linf", "l2")
# A pixel near 1 has a float32 step of 6e-8, and a toolkit may round a few times.
_PIXEL_ROUNDING = 3e-7
_RELATIVE_ROUNDING = 1e-5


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


def checked_eps(eps: object, norm: str) -> float:
    check_choice("norm", norm, NORMS)
    budget = check_number("eps", eps, allow_zero=True)
    if norm == "linf" and budget > 1:
        raise ValueError(
            f"eps={budget:g} is more than the whole [0, 1] range of a pixel. "
            f"Did you mean {budget:g}/255?"
        )
    return budget


def check_finite(z: Tensor, what: str) -> None:
    if not z.isfinite().all():
        raise ValueError(
            f"The model's outputs are NaN or infinite on {what}, so it makes no prediction there."
        )


def check_within_budget(
    adversarial: Tensor, x: Tensor, norm: str, budget: float, source: str
) -> None:
    """`norm` may also be "l0", for a budget in changed values."""
    if adversarial.shape != x.shape or not ((adversarial >= 0) & (adversarial <= 1)).all():
        raise RuntimeError(f"{source} returned images of another shape, NaN or outside [0, 1].")
    order = {"linf": torch.inf, "l2": 2, "l0": 0}[norm]
    size = float(torch.linalg.vector_norm((adversarial - x).flatten(1), order, dim=1).max())
    allowed = budget + _PIXEL_ROUNDING
    if norm == "l2":
        allowed = budget * (1 + _RELATIVE_ROUNDING) + _PIXEL_ROUNDING * x[0].numel() ** 0.5
    if size > allowed:
        raise RuntimeError(f"{source} exceeded its {norm} budget: {size:g} against {budget:g}.")
