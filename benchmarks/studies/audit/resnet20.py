"""He et al.'s ResNet-20 for CIFAR, with the noise of two random defenses.

PNI (He, Rakin and Fan 2019) adds learnt noise to the weights, and RSE (Liu et al. 2018) adds fixed
noise to the input of every convolution. The layers' names are those of the published weights.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional


class _Layer(nn.Module):
    """A 3×3 convolution or, with two dimensions, the head."""

    def __init__(self, shape: tuple[int, ...], *, pni: bool, sigma: float = 0, stride: int = 1):
        super().__init__()
        self.sigma, self.stride = sigma, stride
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[0])) if len(shape) == 2 else None
        self.alpha = nn.Parameter(torch.empty(1)) if pni else None

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if self.alpha is not None:
            weight = weight.addcmul(torch.randn_like(weight), self.alpha * weight.std())
        if self.sigma:
            x = x.add(torch.randn_like(x), alpha=self.sigma)
        if self.bias is not None:
            return functional.linear(x.mean(dim=(2, 3)), weight, self.bias)
        return functional.conv2d(x, weight, stride=self.stride, padding=1)


def _normalised(before: int, after: int, *, pni: bool, sigma: float, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        _Layer((after, before, 3, 3), pni=pni, sigma=sigma, stride=stride), nn.BatchNorm2d(after)
    )


class _Block(nn.Module):
    def __init__(self, before: int, after: int, layer: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.added = after - before  # Such a block halves the image, and pads its shortcut.
        self.first = layer(before, after, stride=2 if self.added else 1)
        self.second = layer(after, after)

    def forward(self, x: Tensor) -> Tensor:
        change = self.second(torch.relu(self.first(x)))
        if self.added:
            x = functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, 0, self.added))
        return torch.relu(x + change)


def resnet20(
    classes: int = 10, *, pni: bool = False, first_sigma: float = 0, sigma: float = 0
) -> nn.Module:
    layer, widths = partial(_normalised, pni=pni, sigma=sigma), [16] * 4 + [32] * 3 + [64] * 3
    parts = OrderedDict(
        stem=_normalised(3, 16, pni=pni, sigma=first_sigma),
        activation=nn.ReLU(),
        blocks=nn.Sequential(*map(partial(_Block, layer=layer), widths, widths[1:])),
        head=_Layer((classes, 64), pni=pni),
    )
    return nn.Sequential(parts)
