"""Models on the line from the given weights to the trained ones (Wortsman et al., 2022)."""

import math
from itertools import cycle, islice

import torch
from torch import Tensor

from ..training import measure_batch_norm
from ._subject import Subject

SHARES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)  # Of the trained weights.
_STATISTICS_IMAGES, _STATISTICS_BATCH = 1000, 64
_SCRIPTED_BATCHES = 64  # At the usual momentum, these leave a thousandth of the old statistics.


def blend(subject: Subject, trained: dict[str, Tensor], share: float, first_lag: float) -> None:
    """Give the subject these weights, with batch norm's statistics measured afresh."""
    # The first filters go back last: they let a perturbation in, and add little clean accuracy.
    shares = dict.fromkeys(subject.layers.first, 1 - (1 - share) ** first_lag)
    given = subject.original
    blended = {
        name: given[name].lerp(value, shares.get(name, share))
        for name, value in trained.items()
        if value.is_floating_point() and not value.equal(given[name])  # A mask may be infinite.
    }
    subject.restore(given | blended)
    if not subject.is_adapter:
        _measure_statistics(subject)
    subject.publish()


@torch.no_grad()
def _measure_statistics(subject: Subject) -> None:
    images, model = subject.train, subject.model
    rows = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    rows = rows[:_STATISTICS_IMAGES]
    parts = rows.tensor_split(math.ceil(len(rows) / _STATISTICS_BATCH))
    batches = (images[one].tensors()[0].to(subject.device) for one in parts)
    torch.manual_seed(0)  # For dropout.
    scripted = (part for part in model.modules() if isinstance(part, torch.jit.ScriptModule))
    if not any(hasattr(part, "running_mean") for part in scripted):
        measure_batch_norm(model, batches)
        return
    model.train()  # Their momentum cannot be set, so they are run until they have settled.
    for x in islice(cycle(batches), _SCRIPTED_BATCHES):
        model(x)
    model.eval()
