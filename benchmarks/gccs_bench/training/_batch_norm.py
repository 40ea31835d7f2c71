"""Measuring batch norm's running statistics afresh, after the weights have jumped."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim.swa_utils import update_bn


def measure_batch_norm(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """A layer that measures nothing, as when the model holds it in eval mode, keeps what it had."""
    layers = [layer for layer in model.modules() if _counts_batches(layer)]
    earlier = [[value.clone() for value in layer.buffers(recurse=False)] for layer in layers]
    update_bn(batches, model)
    for layer, values in zip(layers, earlier, strict=True):
        has_measured = layer.get_buffer("num_batches_tracked") > 0
        for value, old in zip(layer.buffers(recurse=False), values, strict=True):
            value.copy_(value.where(has_measured, old))


def _counts_batches(layer: nn.Module) -> bool:
    return "num_batches_tracked" in dict(layer.named_buffers(recurse=False))
