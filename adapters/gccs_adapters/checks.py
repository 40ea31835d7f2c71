"""Checks on what goes into an attack and on what comes out."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gccs_plugin._support.checks import check_class_indices, describe
from gccs_plugin._support.preprocessing import Preprocessing, Statistics
from gccs_plugin.adversarial.norms import Norm

# Undoing a normalisation leaves pixels a little outside [0, 1].
_LEAST_ROUNDING, _ROUNDING_STEPS = 1e-5, 4


def checked_images(x: Tensor, undone: Statistics | None = None) -> Tensor:
    """Return `x` as contiguous float32 on its own device, with the normalisation `undone`."""
    if not isinstance(x, Tensor) or x.ndim != 4:
        raise ValueError(f"Images must be one N×C×H×W tensor; got {describe(x)}.")
    if x.numel() == 0:
        raise ValueError(f"The batch is empty: there is no image in {describe(x)}.")
    if not x.is_floating_point():
        raise ValueError(f"Images must be floats in [0, 1]; got {x.dtype}. Divide bytes by 255.")
    rounding = max(_LEAST_ROUNDING, _ROUNDING_STEPS * torch.finfo(x.dtype).eps)
    x = x.detach().float().contiguous()
    if undone is not None:
        x = Preprocessing.given(undone).normalize().to(x.device).undo(x)
    low, high = torch.stack(x.aminmax()).tolist()
    if -rounding <= low <= high <= 1 + rounding:
        return x if 0 <= low <= high <= 1 else x.clamp(0, 1)
    if undone is not None:
        raise ValueError(
            f"With normalize={undone!r} undone, the images run from {low:.4g} to {high:.4g}, not "
            "within [0, 1]. They were normalised with other statistics."
        )
    raise ValueError(
        f"Images must lie in [0, 1]; these run from {low:.8g} to {high:.8g}. If the model expects "
        "normalised input, pass [0, 1] images and normalize=(mean, std). The audit also takes "
        "normalised ones, with normalize=(mean, std), already_normalized=True."
    )


def checked_labels(y: object, count: int, num_classes: int, name: str = "Labels") -> Tensor:
    labels = label_tensor(y, count, name)
    check_class_indices(labels, num_classes, name)
    return labels.long()


def label_tensor(y: Any, count: int, name: str = "Labels") -> Tensor:
    """Return a copy of the labels as indices. Whole floats count, as binary losses use them."""
    try:
        labels = torch.as_tensor(y).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{name} are needed, as one class index for each image; got {describe(y)}."
        ) from error
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} must be {count} class indices, one for each image; got {describe(labels)}."
        )
    return (labels.long() if (labels == labels.long()).all() else labels).view(count)


def check_finite(z: Tensor, what: str) -> None:
    if not z.isfinite().all():
        raise ValueError(
            f"The model's outputs are NaN or infinite on {what}, so it makes no prediction there."
        )


class AttackError(RuntimeError):
    """Raised when an attack fails or exceeds its budget. The message names the attack."""


@dataclass(frozen=True)
class Threat:
    """Holds a threat model: a norm, and the budget `eps` in that norm."""

    norm: Norm
    eps: float

    def __str__(self) -> str:
        return f"{self.norm.symbol} {self.norm.budget_text(self.eps)}"

    def allows(self, adversarial: Tensor, x: Tensor) -> Tensor:
        """Return whether each image's perturbation is within the budget."""
        return self.norm.size(adversarial - x) <= self.norm.with_rounding(self.eps, x[0].numel())

    def check(self, adversarial: Tensor, x: Tensor, source: str) -> None:
        """Raise AttackError unless the examples are shaped like `x`, in [0, 1] and in budget."""
        if adversarial.shape != x.shape:
            raise AttackError(f"{source} returned {describe(adversarial)} for {describe(x)}.")
        if not ((adversarial >= 0) & (adversarial <= 1)).all():
            raise AttackError(f"{source} returned images that are NaN or outside [0, 1].")
        if not self.allows(adversarial, x).all():
            size = float(self.norm.size(adversarial - x).max())
            raise AttackError(
                f"{source} exceeded its {self.norm.name} budget: {size:g} against {self.eps:g}."
            )
