"""Models on the line from the given weights to the trained ones (Wortsman et al., 2022)."""

import math

import torch
from torch import Tensor

from gccs_plugin.torch_guards.modules import first_convolution

from ..training import measure_batch_norm
from ._subject import Subject

SHARES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)  # Of the trained weights.
_STATISTICS_IMAGES, _STATISTICS_BATCH = 1000, 64


def blend(subject: Subject, trained: dict[str, Tensor], share: float) -> None:
    """Give the subject these weights, with batch norm's statistics measured afresh."""
    stem = first_convolution(subject.network)
    stems = {f"{name}.weight" for name, part in subject.network.named_modules() if part is stem}
    # The first filters go back last: they let a perturbation in, and add little clean accuracy.
    shares = dict.fromkeys(stems, 1 - (1 - share) ** 3)
    subject.restore(
        {
            name: subject.original[name].lerp(value, shares.get(name, share))
            for name, value in trained.items()
            if value.is_floating_point()
        }
    )
    _measure_statistics(subject)
    subject.restore(subject.weights())  # Rounded to the types in which they will be written.


def _measure_statistics(subject: Subject) -> None:
    images, device = subject.train, subject.device
    rows = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    rows = rows[:_STATISTICS_IMAGES]
    batches = rows.tensor_split(math.ceil(len(rows) / _STATISTICS_BATCH))
    torch.manual_seed(0)  # For dropout.
    measure_batch_norm(subject.model, (images[one].tensors()[0].to(device) for one in batches))
