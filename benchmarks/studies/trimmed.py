"""ResNet-18 with the stock stem, for images of 17 to 32 pixels, at half the cost on a CPU.

Its last two stages see maps of 2×2 and 1×1, where most taps of a 3×3 kernel meet only padding.
Here those convolutions are matrix products without such taps. Outputs and gradients are the same.
"""

from itertools import product

import timm
import torch
import torchvision
from torch import Tensor, nn


class _OnTinyMap(nn.Module):
    def __init__(self, stock: nn.Conv2d, side: int) -> None:
        super().__init__()
        self.side, self.side_out = side, (side - 1) // stock.stride[0] + 1
        taps = slice(2 - self.side_out, 1 + side)
        weight = stock.weight.detach()[:, :, taps, taps].permute(2, 3, 0, 1)
        self.taps = len(weight)
        self.weight = nn.Parameter(weight.flatten(0, 1).permute(1, 0, 2).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != (self.side, self.side):
            raise ValueError("The trimmed ResNet-18 takes images of 17 to 32 pixels.")
        kernel = self.weight.unflatten(1, (self.taps, self.taps))
        if self.side_out > 1:
            corners = product(range(self.side_out - 1, -1, -1), repeat=2)
            kernel = torch.cat(
                [kernel[:, i : i + self.side, j : j + self.side] for i, j in corners]
            )
        z = nn.functional.linear(x.permute(0, 2, 3, 1).flatten(1), kernel.flatten(1))
        return z.unflatten(1, (self.side_out, self.side_out, -1)).permute(0, 3, 1, 2)


def trim(network: nn.Module) -> nn.Module:
    sides = {"layer3.0.conv2": 2, "layer3.1.conv1": 2, "layer3.1.conv2": 2, "layer4.0.conv1": 2}
    sides |= {"layer4.0.conv2": 1, "layer4.1.conv1": 1, "layer4.1.conv2": 1}
    for name, side in sides.items():
        stock = network.get_submodule(name)
        assert isinstance(stock, nn.Conv2d)
        network.set_submodule(name, _OnTinyMap(stock, side))
    return network


def resnet18(num_classes: int, in_chans: int) -> nn.Module:
    network = torchvision.models.resnet18(num_classes=num_classes)
    network.conv1 = nn.Conv2d(in_chans, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(network.conv1.weight, mode="fan_out")
    return trim(network)


def pretrained_resnet18(num_classes: int, in_chans: int) -> nn.Module:
    """What `--model resnet18.a1_in1k --pretrained` builds."""
    options = {"num_classes": num_classes, "in_chans": in_chans}
    return trim(timm.create_model("resnet18.a1_in1k", pretrained=True, **options))
