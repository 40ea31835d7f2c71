"""Building a network by name: built in, from timm, from torchvision or from `module:factory`."""

import copy
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin._support.checks import describe, suggest
from gccs_plugin._support.networks import first_convolution

from ..data.dataset import Shape
from ..options.user_code import import_object


class _Block(nn.Module):
    """Implements the block of He et al. (2016).

    A shortcut that changes the shape starts after the first activation.
    """

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.activation = nn.Sequential(nn.BatchNorm2d(before), nn.ReLU(inplace=True))
        self.body = nn.Sequential(
            _convolution(before, after, stride),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            _convolution(after, after),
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
        shape: Shape,
        num_classes: int,
        stem: int,
        widths: Sequence[int],
        blocks: int,
        *,
        kaiming_normal: bool = False,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = [_convolution(shape[0], stem)]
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


class ShakeShake(nn.Module):
    """Implements the 26-layer Shake-Shake ResNet of Gastaldi (2017), for small images."""

    def __init__(self, shape: Shape, num_classes: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = [_convolution(shape[0], 16), nn.BatchNorm2d(16)]
        channels = 16
        for outputs, stride in ((width, 1), (2 * width, 2), (4 * width, 2)):
            layers.append(_ShakeBlock(channels, outputs, stride))
            layers += [_ShakeBlock(outputs, outputs, 1) for _ in range(3)]
            channels = outputs
        self.features = nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


class _ShakeBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.left, self.right = (_branch(inputs, outputs, stride) for _ in range(2))
        self.skip = nn.Identity() if inputs == outputs else _Widen(inputs, outputs, stride)

    def forward(self, x: Tensor) -> Tensor:
        left, right = self.left(x), self.right(x)
        return self.skip(x) + (shake(left, right) if self.training else (left + right) / 2)


def shake(left: Tensor, right: Tensor) -> Tensor:
    """Mix two branches by a random weight for each image, and their gradients by another."""
    forward, backward = torch.rand(2, len(left), 1, 1, 1, device=left.device).to(left.dtype)
    gap = left - right
    # A custom backward pass would keep the regularisers from differentiating twice.
    return right + backward * gap + (forward - backward) * gap.detach()


class _Widen(nn.Module):
    """Implements Shake-Shake's shortcut for a block that changes the number of channels."""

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


class SmallNetwork(nn.Module):
    """Classifies with three convolutions and two linear layers, and is sized for a CPU."""

    def __init__(self, shape: Shape, num_classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        layers: list[nn.Module] = []
        for outputs in (16, 32, 64):
            layers += [
                _convolution(channels, outputs),
                nn.MaxPool2d(2, ceil_mode=True),  # Pooling first quarters the next layers' work.
                nn.BatchNorm2d(outputs),
                nn.ReLU(inplace=True),
            ]
            channels, height, width = outputs, math.ceil(height / 2), math.ceil(width / 2)
        hidden = nn.Linear(channels * height * width, 128)
        self.features = nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(inplace=True))
        self.head = nn.Linear(128, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x.to(memory_format=torch.channels_last)))


def _resnet18_small(shape: Shape, num_classes: int) -> nn.Module:
    from torchvision.models import resnet18

    network = resnet18(num_classes=num_classes)
    network.conv1 = _convolution(shape[0], 64)
    network.maxpool = nn.Identity()
    return network


BUILT_IN: dict[str, Callable[[Shape, int], nn.Module]] = {
    "small": SmallNetwork,
    "resnet18-small": _resnet18_small,
    "preact-resnet18": partial(PreActResNet, stem=64, widths=(64, 128, 256, 512), blocks=2),
    "wrn-28-10": partial(
        PreActResNet, stem=16, widths=(160, 320, 640), blocks=4, kaiming_normal=True
    ),
    "shake-shake-96": partial(ShakeShake, width=96),
    "shake-shake-112": partial(ShakeShake, width=112),
}

# timm and torchvision both have these networks, with the same keys but different outputs. Under
# every other name that they share, the keys differ or the outputs are equal. A test checks this.
_ALIKE_BUT_DIFFERENT = {"inception_v3": "only torchvision's rescales its input (transform_input)"}


def build_network(
    name: str, shape: Shape, num_classes: int, *, pretrained: bool = False
) -> nn.Module:
    """Build an ordinary classifier.

    A name that both libraries have is timm's, unless it is written as `torchvision/NAME`.
    """
    if name in BUILT_IN or ":" in name:
        if pretrained:
            raise ValueError(f"--pretrained needs a timm model; {name} is not one.")
        if name in BUILT_IN:
            return BUILT_IN[name](shape, num_classes)
        return call_factory(name, num_classes=num_classes, in_chans=shape[0])

    import timm
    from torchvision import models

    name = name.removeprefix("timm/")
    if timm.is_model(name):
        return timm_network(name, shape, num_classes, {"pretrained": pretrained})
    in_torchvision = models.list_models(models)
    if name.removeprefix("torchvision/") not in in_torchvision:
        choices = [*BUILT_IN, *timm.list_models(), *in_torchvision]
        raise ValueError(f"Unknown model {name!r}. {suggest(name, choices)}")
    if pretrained:
        raise ValueError(f"--pretrained needs a timm model; {name} is torchvision's.")
    return _torchvision_network(name.removeprefix("torchvision/"), shape, num_classes)


def timm_config(name: str) -> Any | None:
    """Return timm's pretrained config for this name, or None if the name is not timm's."""
    import timm

    name = name.removeprefix("timm/")
    if ":" in name or not timm.is_model(name):
        return None
    architecture = name.partition(".")[0]
    if "." in name and name not in (tagged := timm.list_pretrained(f"{architecture}.*")):
        raise ValueError(
            f"timm has no weights named {name!r}. {suggest(name, [architecture, *tagged])}"
        )
    return timm.get_pretrained_cfg(name)


def networks_named(name: str) -> list[str]:
    """Return the networks that `name` may mean, among which a file's keys decide."""
    import timm
    from torchvision import models

    if name in _ALIKE_BUT_DIFFERENT:
        raise ValueError(
            f"timm and torchvision both have {name}, with the same keys, but "
            f"{_ALIKE_BUT_DIFFERENT[name]}. Say which one trained these weights: --model "
            f"timm/{name} or --model torchvision/{name}."
        )
    is_shared = ":" not in name and timm.is_model(name) and name in models.list_models(models)
    return [name, f"torchvision/{name}"] if is_shared else [name]


def timm_network(name: str, shape: Shape, num_classes: int, arguments: dict[str, Any]) -> nn.Module:
    """Build a timm network for this image shape. `arguments` go to `timm.create_model`."""
    import timm

    options: dict[str, Any] = {"num_classes": num_classes, "in_chans": shape[0]}
    if getattr(timm_config(name), "fixed_input_size", False):
        options["img_size"] = shape[1:]
    try:
        return timm.create_model(name, **options | arguments)
    except Exception as error:  # Downloads and builders fail in many ways.
        raise ValueError(f"timm cannot build {name} for images of {shape}: {error}") from error


def _torchvision_network(name: str, shape: Shape, num_classes: int) -> nn.Module:
    from torchvision import models

    options = {"image_size": shape[1]} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"init_weights": True}  # They warn unless this default is given.
    try:
        network = models.get_model(name, num_classes=num_classes, **options)
    except AssertionError as error:
        raise ValueError(f"torchvision cannot build {name} for {shape} images: {error}") from error
    stem = first_convolution(network)
    if stem is not None and stem.in_channels != shape[0]:
        # The summed filters treat a grey image like three equal channels, as in timm.
        stem.weight = nn.Parameter(stem.weight.detach().sum(dim=1, keepdim=True))
        stem.in_channels = 1
    return network


def call_factory(reference: str, **offered: int) -> nn.Module:
    """Call a user's factory with those of the `offered` arguments that it names."""
    factory = import_object(reference)
    if isinstance(factory, nn.Module) or not callable(factory):
        raise ValueError(f"{reference} must be a function or class that builds a torch.nn.Module.")
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ValueError(f"Cannot call {reference} with only {offered}: {error}.") from error
    network = factory(**arguments)
    if not isinstance(network, nn.Module):
        raise ValueError(f"{reference} returned a {type(network).__name__}, not a torch.nn.Module.")
    return network


Transform = Callable[[Tensor], Tensor] | type[nn.Module]


class PixelTransform(nn.Module):
    """Applies a function or a module that maps images in [0, 1] to images of the same shape."""

    def __init__(self, transform: Transform, name: str) -> None:
        super().__init__()
        if not callable(transform):
            raise ValueError(f"The transform {name} must be a function from images to images.")
        self.name = name
        try:
            self.function = transform() if isinstance(transform, type) else copy.deepcopy(transform)
        except TypeError as error:
            raise ValueError(f"Cannot build the transform {name}: {error}.") from error

    def forward(self, x: Tensor) -> Tensor:
        images = self.function(x.clone())  # It may work in place.
        if not isinstance(images, Tensor) or images.shape != x.shape:
            raise ValueError(
                f"The transform {self.name} must return images of the shape that it is given, "
                f"{tuple(x.shape)}; got {describe(images)}."
            )
        return images.to(x.dtype)


class TransformedNetwork(nn.Sequential):
    """Applies the transform to the pixels, then the normalisation, and then the network.

    Its weights have keys that the bare network lacks, so they cannot be loaded into it.
    """

    def __init__(self, transform: PixelTransform, normalize: nn.Module, network: nn.Module) -> None:
        super().__init__(OrderedDict(transform=transform, normalize=normalize, network=network))


def without_transform(network: nn.Module) -> nn.Module:
    """Return the network inside a `TransformedNetwork`, or any other network as it is."""
    return network.get_submodule("network") if isinstance(network, TransformedNetwork) else network
