"""Apply a user's transform of the pixels as the first layer of a network."""

import copy
from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn

from gccs_plugin.arguments.checks import describe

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

    Its weights have keys that the bare network lacks, so no reader can take it for that.
    """

    def __init__(self, transform: PixelTransform, normalize: nn.Module, network: nn.Module) -> None:
        super().__init__(OrderedDict(transform=transform, normalize=normalize, network=network))


def without_transform(network: nn.Module) -> nn.Module:
    return network.get_submodule("network") if isinstance(network, TransformedNetwork) else network
