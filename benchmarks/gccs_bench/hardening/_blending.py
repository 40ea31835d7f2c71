"""Interpolation between the original and the hardened weights (WiSE-FT, Wortsman et al., 2022)."""

import math
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.memory import BatchSize

from ..data import Split
from ..training import measure_batch_norm
from ._subject import TrainableCopy

_STATISTICS_IMAGES, _STATISTICS_BATCH = 1000, 64
_SCRIPTED_BATCHES = 64  # At the usual momentum, these leave a thousandth of the old statistics.


def interpolate(trainable: TrainableCopy, hardened: dict[str, Tensor], coefficient: float) -> None:
    """Load the interpolated weights, and measure batch norm's statistics for them."""
    original = trainable.original
    # Unchanged tensors are left alone, since a mask may hold infinities, which would become NaN.
    interpolated = {
        name: original[name].lerp(value, coefficient)
        for name, value in hardened.items()
        if value.is_floating_point() and not value.equal(original[name])
    }
    trainable.restore(original | interpolated)
    if not trainable.is_adapter:
        order = torch.randperm(len(trainable.train), generator=torch.Generator().manual_seed(0))
        images = trainable.train[order[:_STATISTICS_IMAGES]]
        batch = BatchSize.for_images(images.shape, _STATISTICS_BATCH)
        batch.retry(
            lambda: _measure_statistics(trainable.model, images, batch.size, trainable.device)
        )
    trainable.publish()


@torch.no_grad()
def _measure_statistics(
    model: nn.Module, images: Split, batch_size: int, device: torch.device
) -> None:
    count = min(math.ceil(len(images) / batch_size), len(images) // 2)  # Batch norm needs two.
    parts = torch.arange(len(images)).tensor_split(count)
    batches = (images[rows].tensors()[0].to(device) for rows in parts)
    torch.manual_seed(0)  # Dropout must give the same statistics in every run.
    scripted = (part for part in model.modules() if isinstance(part, torch.jit.ScriptModule))
    if not any(hasattr(part, "running_mean") for part in scripted):
        measure_batch_norm(model, batches)
        return
    model.train()  # A scripted layer's momentum cannot be set, so it is run until it has settled.
    for x in islice(cycle(batches), _SCRIPTED_BATCHES):
        model(x)
    model.eval()
