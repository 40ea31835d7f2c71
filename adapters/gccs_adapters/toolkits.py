"""The adapters for ART and torchattacks. A toolkit is imported only when it is asked for."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin import GCCSClassifier
from gccs_plugin._support.checks import check_count
from gccs_plugin._support.networks import placement

from .guard import Guarded, seeded


def to_art(
    model: nn.Module,
    input_shape: Sequence[int],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    loss: nn.Module | None = None,
) -> Any:
    """Return an ART `PyTorchClassifier` that shares `model`'s weights, for images in [0, 1].

    Attacks see each image's own cross-entropy. `fit` and ART's trainers use `optimizer` and
    `loss`, which by default is a wrapped model's GCCS loss, or else cross-entropy.
    """
    from .art_estimator import Estimator, TrainingLoss

    guarded = Guarded(model)
    shape = tuple(check_count("Each side of input_shape", side) for side in input_shape)
    device = placement(guarded)[0]
    try:
        with torch.no_grad(), seeded(0, device):
            num_classes = guarded(torch.zeros(1, *shape, device=device)).shape[1]
    except RuntimeError as error:
        raise ValueError(
            f"The model fails on input_shape={shape}, as (C, H, W): {error}"
        ) from error
    if loss is None:
        wrapped = isinstance(model, GCCSClassifier) and optimizer is not None
        loss = model.criterion() if wrapped else nn.CrossEntropyLoss()  # type: ignore[operator]
    return Estimator(
        guarded,
        TrainingLoss(loss),
        shape,
        num_classes,
        optimizer=optimizer,
        clip_values=(0.0, 1.0),
        device_type="gpu" if device.type == "cuda" else "cpu",
    )


def generate_with_art(method: Any, x: Tensor, y: Tensor, num_classes: int) -> Tensor:
    """Run an ART attack on tensors, by way of the arrays and one-hot labels that it takes."""
    one_hot = nn.functional.one_hot(y, num_classes).float()
    return torch.from_numpy(method.generate(x.cpu().numpy(), one_hot.cpu().numpy()))


def to_torchattacks(model: nn.Module) -> nn.Module:
    """Return a module for any torchattacks attack.

    It shares `model`'s weights, and never changes it.
    """
    return Guarded(model)


def import_torchattacks() -> ModuleType:
    try:
        return importlib.import_module("torchattacks")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"torchattacks is not available ({error}). Install it with `pip install --no-deps "
            "torchattacks`, which skips its needless pin on requests, or install this package "
            "with the extra: `pip install 'gccs-plugin[torchattacks]'`."
        ) from error
