"""Adversarial weight perturbation (AWP), after Wu, Xia and Wang (2020)."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from ..torch_guards.kernels import uncompiled

T = TypeVar("T")


class _Bound(nn.Module, Generic[T]):
    """Lets one `functional_call` cover a loss that calls the model several times."""

    def __init__(self, model: nn.Module, work: Callable[[nn.Module], T]) -> None:
        super().__init__()
        self.model, self.work = model, work

    def forward(self) -> T:
        return self.work(self.model)


def with_perturbed_weights(model: nn.Module, work: Callable[[nn.Module], T], size: float) -> T:
    """Return `work(model)`, with each weight matrix moved up the loss by `size` of its norm.

    `work` returns the loss, or a tuple that ends in it. The weights themselves never change, and
    they get the gradient of the moved ones.
    """
    if not size:
        return work(model)
    bound = _Bound(model, work)
    weights = {
        name: weight
        for name, weight in bound.named_parameters()
        if weight.ndim > 1 and weight.requires_grad
    }
    with uncompiled():
        gradients = _gradients(bound, weights)
        moved = {
            name: weight + gradient * (size * weight.detach().norm() / _length(gradient))
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        }
        return functional_call(bound, moved)


@torch.enable_grad()
def _gradients(bound: nn.Module, weights: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    """Take the gradients on copies, so that batch norm's statistics see each batch once."""
    copies = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    buffers = {name: buffer.clone() for name, buffer in bound.named_buffers()}
    result = functional_call(bound, copies | buffers)
    loss = result[-1] if isinstance(result, tuple) else result
    return torch.autograd.grad(loss.sum(), list(copies.values()), materialize_grads=True)


def _length(gradient: Tensor) -> Tensor:
    return gradient.norm().clamp_min(1e-20)
