"""Build a network by name: built in, from timm, from torchvision or from `module:factory`."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin.arguments.checks import suggest
from gccs_plugin.torch_guards.modules import first_convolution

from ..data import Shape
from ..experiment import import_object
from ._residual import PreActResNet
from ._shake_shake import ShakeShake


class SmallNetwork(nn.Module):
    """Has three convolutions and two linear layers, and is sized for a CPU."""

    def __init__(self, shape: Shape, num_classes: int) -> None:
        super().__init__()
        channels, height, width = shape
        layers: list[nn.Module] = []
        for outputs in (16, 32, 64):
            layers += [
                nn.Conv2d(channels, outputs, 3, padding=1, bias=False),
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
    network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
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

# Under every other shared name, the keys differ or the outputs are equal. A test compares them.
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
    stock = models.list_models(models)
    if name.removeprefix("torchvision/") not in stock:
        choices = [*BUILT_IN, *timm.list_models(), *stock]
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
