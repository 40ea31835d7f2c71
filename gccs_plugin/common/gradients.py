"""Getting input gradients from models that were built in unusual ways, or saying why not."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from .devices import is_out_of_memory


@contextmanager
def without_reentrant_checkpoints() -> Iterator[None]:
    """Run checkpointed blocks plainly: that kind allows no gradient for the images alone."""

    def plainly(function: Callable[..., Any], _keep_random_state: bool, *inputs: Any) -> Any:
        return function(*inputs)

    if "apply" in vars(CheckpointFunction):
        yield
        return
    CheckpointFunction.apply = plainly
    try:
        yield
    finally:
        del CheckpointFunction.apply  # It is inherited.


def has_inference_tensors(model: nn.Module) -> bool:
    return any(tensor.is_inference() for tensor in chain(model.parameters(), model.buffers()))


def gradient_failure(model: nn.Module, images: Tensor) -> str | None:
    """Why a model that returns logits, and runs on these images, cannot be differentiated."""
    points = images.clone().requires_grad_()
    try:
        torch.autograd.grad(model(points)[:, -1].sum(), points)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return "it is quantised" if is_quantised(model) else str(error).splitlines()[0]
    return None


def is_quantised(model: nn.Module) -> bool:
    kinds = chain(map(type, model.modules()), map(type, model.parameters()))
    return any(".quantized" in kind.__module__ or "torchao" in kind.__module__ for kind in kinds)
