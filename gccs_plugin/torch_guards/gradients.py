"""Getting input gradients from models that were built in unusual ways, or saying why not."""

from itertools import chain

import torch
from torch import Tensor, nn

from .devices import is_out_of_memory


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
