"""Faster ways to call a convolutional network: channels last, and bf16 for gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.devices import has_native_bf16

from .unusual_use import may_fail

Network = Callable[[Tensor], Tensor]

_LEAST_BYTES = 50_000  # Of an image's activations. Below it, the conversions eat up the gain.
_MOST_ERROR = 0.05  # Of the outputs' spread.


def has_convolutions(network: nn.Module) -> bool:
    return any(weight.ndim == 4 for weight in network.parameters())


def is_worth_shortcuts(network: nn.Module, bytes_per_image: int) -> bool:
    return bytes_per_image >= _LEAST_BYTES and has_convolutions(network)


@dataclass(frozen=True)
class Shortcuts:
    channels_last: bool = False
    bf16: bool = False
    error: float = 0.0  # Of a margin in bf16.

    @classmethod
    def allowed(cls, network: Network, images: Tensor, noise: float) -> "Shortcuts":
        """Those with which the model runs, and gives about the same outputs."""
        with torch.no_grad():
            z = network(images)
        spread = (z.amax(dim=1) - z.amin(dim=1)).mean()
        allowance = float(_MOST_ERROR * spread + 4 * noise * z.abs().max())
        types = (True, False) if has_native_bf16(images.device) else (False,)
        # A CPU draws noise for channels-last activations several times more slowly.
        layouts = (False,) if noise and images.is_cpu else (True, False)
        for trial in (cls(last, bf16) for bf16 in types for last in layouts if last or bf16):
            error = _error(partial(trial.roughly, network), images, z)
            if error <= allowance:
                return cls(trial.channels_last, trial.bf16, error)
        return cls()

    def laid_out(self, points: Tensor) -> Tensor:
        """A GPU's kernels gain from channels last only at a lower precision."""
        is_faster = self.channels_last and (
            points.is_cpu or torch.is_autocast_enabled(points.device.type)
        )
        return points.to(memory_format=torch.channels_last) if is_faster else points

    def roughly(self, network: Network, points: Tensor) -> Tensor:
        if not self.bf16:
            return network(self.laid_out(points))
        with torch.autocast(points.device.type, torch.bfloat16):
            return network(self.laid_out(points))


def _error(network: Network, images: Tensor, z: Tensor) -> float:
    points = images.clone().requires_grad_()
    with may_fail():
        rough = network(points)
        (gradient,) = torch.autograd.grad(rough[:, -1].sum(), points)
        if gradient.isfinite().all():
            return float((rough.detach() - z).abs().max())
    return torch.inf
