"""Define the two pre-activation residual networks that are usual in adversarial training."""

from collections.abc import Sequence

from torch import Tensor, nn


class _Block(nn.Module):
    """Implements the block of He et al. (2016).

    A shortcut that changes the shape starts after the first activation.
    """

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(before), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            nn.Conv2d(before, after, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
        )
        keeps_shape = before == after and stride == 1
        self.shortcut = None if keeps_shape else nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        return self.body(activated) + (x if self.shortcut is None else self.shortcut(activated))


class PreActResNet(nn.Module):
    """Classifies small images. Each stage after the first halves their height and width."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        num_classes: int,
        stem: int,
        widths: Sequence[int],
        blocks: int,
        *,
        kaiming_normal: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [nn.Conv2d(shape[0], stem, 3, padding=1, bias=False)]
        channels = stem
        for stage, width in enumerate(widths):
            for block in range(blocks):
                layers.append(_Block(channels, width, stride=2 if stage and not block else 1))
                channels = width
        layers += [nn.BatchNorm2d(channels), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1)]
        self.features = nn.Sequential(*layers, nn.Flatten())
        self.head = nn.Linear(channels, num_classes)
        for part in self.modules():
            if kaiming_normal and isinstance(part, nn.Conv2d):
                nn.init.kaiming_normal_(part.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))
