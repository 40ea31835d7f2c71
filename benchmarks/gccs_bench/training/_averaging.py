"""A moving average of a model's weights, and measuring batch norm afresh after they have jumped."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn


class Average:
    """Averages the weights: uniformly for `span` steps, and then exponentially with that span.

    Unlike torch's AveragedModel it reads no counter from the device, and never includes the
    untrained weights, which in a short run would not fade in time.
    """

    def __init__(self, model: nn.Module, span: float) -> None:
        self.model, self.span = model, span
        state = [*model.named_parameters(), *model.named_buffers()] if span else []
        self._live = {name: value.detach() for name, value in state if value.is_floating_point()}
        self.values = {name: value.clone() for name, value in self._live.items()}

    def update(self, step: int) -> None:
        """Add the present weights to the average. `step` counts from 1."""
        if self.span:
            share = 1 / max(1, min(step, self.span))
            torch._foreach_lerp_(list(self.values.values()), list(self._live.values()), share)

    def restore(self, values: dict[str, Tensor]) -> None:
        for name, value in self.values.items():
            value.copy_(values.get(name, value))

    def apply(self, batches: Iterable[Tensor]) -> None:
        """Give the model the averaged weights, and measure batch norm afresh on `batches`.

        Their average would not fit these weights: under a strong decay, variances fall so far that
        the first steps' outweigh all others.
        """
        if self.span:
            for name, value in self._live.items():
                value.copy_(self.values[name])
            measure_batch_norm(self.model, batches)

    @contextmanager
    def applied(self, batches: Iterable[Tensor]) -> Iterator[None]:
        state = self.model.state_dict().values() if self.span else ()
        trained = [(value, value.clone()) for value in state]
        self.apply(batches)
        try:
            yield
        finally:
            for value, before in trained:
                value.copy_(before)


def measure_batch_norm(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Measure batch norm's statistics afresh on `batches`. After an error, it can be run again.

    A layer that measures nothing, as when the model holds it in eval mode, keeps what it had.
    """
    layers = [layer for layer in model.modules() if _counts_batches(layer)]
    earlier = [[value.clone() for value in layer.buffers(recurse=False)] for layer in layers]
    momenta = {layer: vars(layer)["momentum"] for layer in layers if "momentum" in vars(layer)}
    was_training = model.training
    try:
        update_bn(batches, model)
    except BaseException:  # update_bn restores the mode and the momenta only if it succeeds.
        model.train(was_training)
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        raise
    finally:
        for layer, values in zip(layers, earlier, strict=True):
            has_measured = layer.get_buffer("num_batches_tracked") > 0
            for value, old in zip(layer.buffers(recurse=False), values, strict=True):
                value.copy_(value.where(has_measured, old))


def _counts_batches(layer: nn.Module) -> bool:
    return "num_batches_tracked" in dict(layer.named_buffers(recurse=False))
