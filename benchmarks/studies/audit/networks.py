"""The published networks that a list of torch's layers cannot describe."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class _Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        first, second = nn.Conv2d(before, after, 3, stride, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.skip(x) + self.body(x))


def _group_sort() -> nn.Module:
    def sorted_in_pairs(x: Tensor) -> Tensor:
        first, second = x.unflatten(1, (-1, 2)).unbind(2)
        return torch.stack([first.minimum(second), first.maximum(second)], dim=2).view_as(x)

    return _Function(sorted_in_pairs)


def _head(features: int, activation: Callable[[], nn.Module]) -> list[nn.Module]:
    return [nn.Flatten(), nn.Linear(features, 100), activation(), nn.Linear(100, 10)]


def _residual(widths: tuple[int, ...], features: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 3, 2, 1), nn.ReLU()]
    for before, after in pairwise(widths):
        layers += [_Block(before, after, 2), _Block(after, after, 1)]
    return layers + _head(features, nn.ReLU)


def _plain(
    channels: int, padding: int, features: int, activation: Callable[[], nn.Module]
) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for before, after in pairwise((channels, 16, 32)):
        layers += [nn.Conv2d(before, after, 4, 2, padding), activation()]
    return layers + _head(features, activation)


def _thresholded() -> list[nn.Module]:
    layers: list[nn.Module] = [_Function(lambda x: (x >= 0.5).to(x.dtype))]
    shapes = zip(pairwise((1, 20, 70, 256)), (5, 4, 3), (1, 2, 2), strict=True)
    for (before, after), kernel, stride in shapes:
        layers += [nn.Conv2d(before, after, kernel, stride), nn.BatchNorm2d(after), nn.ELU()]
    return [*layers, nn.Conv2d(256, 10, 5), nn.Flatten()]


def _binarised() -> list[nn.Module]:
    shrunk = partial(nn.functional.interpolate, size=20, mode="bilinear", antialias=True)
    layers: list[nn.Module] = [_Function(shrunk), nn.Flatten(), _Function(torch.sign)]
    for before, after in pairwise((400, 200, 100, 100)):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), _Function(torch.sign)]
    return [*layers, nn.Linear(100, 10)]


LAYERS: dict[str, Callable[[], list[nn.Module]]] = {
    "cifar_resnet2b": partial(_residual, (8, 16), 1024),
    "cifar_resnet4b": partial(_residual, (16, 32, 32), 512),
    "cifar_sigmoid": partial(_plain, 3, 0, 1152, nn.Sigmoid),
    "cifar_groupsort": partial(_plain, 3, 1, 2048, _group_sort),
    "mnist_groupsort": partial(_plain, 1, 1, 1568, _group_sort),
    "mnist_groupsort_sharp": partial(_plain, 1, 1, 1568, _group_sort),
    "mnist_thresholded_cnn": _thresholded,
    "mnist_binarised_mlp": _binarised,
}
