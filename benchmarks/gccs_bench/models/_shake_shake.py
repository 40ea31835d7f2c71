"""Define Shake-Shake-26 (Gastaldi 2017)."""

import torch
from torch import Tensor, nn


class ShakeShake(nn.Module):
    def __init__(self, shape: tuple[int, int, int], num_classes: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [_convolution(shape[0], 16), nn.BatchNorm2d(16)]
        channels = 16
        for outputs, stride in ((width, 1), (2 * width, 2), (4 * width, 2)):
            layers.append(_Block(channels, outputs, stride))
            layers += [_Block(outputs, outputs, 1) for _ in range(3)]
            channels = outputs
        self.features = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.left, self.right = (_branch(inputs, outputs, stride) for _ in range(2))
        self.skip = nn.Identity() if inputs == outputs else _Widen(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.left(x), self.right(x)
        return self.skip(x) + (shake(left, right) if self.training else (left + right) / 2)


def shake(left: Tensor, right: Tensor) -> Tensor:
    """Mix each image by one random weight, and its gradient by another."""
    forward, backward = torch.rand(2, len(left), 1, 1, 1, device=left.device).to(left.dtype)
    gap = left - right
    # A custom backward pass would keep the regularisers from differentiating twice.
    return right + backward * gap + (forward - backward) * gap.detach()


class _Widen(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.plain, self.shifted = (
            nn.Conv2d(inputs, outputs // 2, 1, stride, bias=False) for _ in range(2)
        )
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        shifted = nn.functional.pad(x[:, :, 1:, 1:], (0, 1, 0, 1))
        return self.norm(torch.cat([self.plain(x), self.shifted(shifted)], dim=1))


def _branch(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.ReLU(), _convolution(inputs, outputs, stride), nn.BatchNorm2d(outputs)),
        *(nn.ReLU(), _convolution(outputs, outputs), nn.BatchNorm2d(outputs)),
    )


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
