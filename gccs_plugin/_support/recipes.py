"""Recipes: a name and a few arguments that rebuild a timm or torchvision backbone."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .files import check_classes, check_image_shape
from .networks import fixed_size, is_timm, is_torchvision, likely_shape

Recipe = dict[str, Any]

# Other arguments, such as pretrained= and checkpoint_path=, could download or unpickle.
_ALLOWED_ARGUMENTS = {
    "timm": {"num_classes", "in_chans", "img_size", "patch_size", "global_pool"},
    "torchvision": {"image_size", "transform_input", "init_weights", "aux_logits"},
}


def build(recipe: Recipe) -> nn.Module:
    """Build an untrained backbone. The recipe comes from a file, so nothing in it is trusted."""
    library, name, arguments = recipe["library"], recipe["name"], recipe["arguments"]
    if library not in _ALLOWED_ARGUMENTS or not set(arguments) <= _ALLOWED_ARGUMENTS[library]:
        raise ValueError(f"The checkpoint asks for a backbone that load does not build: {recipe}.")
    check_classes(arguments.get("num_classes", 0), "Its backbone")
    size = arguments.get("img_size", arguments.get("image_size", 1))
    sides = [size] * 2 if isinstance(size, int) else size
    check_image_shape([arguments.get("in_chans", 1), *sides], "Its backbone")
    if library == "timm":
        import timm

        if name in timm.list_models():
            return timm.create_model(name, pretrained=False, **arguments)
    else:
        from torchvision import models

        if name in models.list_models(models):
            return models.get_model(name, weights=None, **arguments)
    raise ValueError(
        f"The checkpoint's backbone {name!r} is not in the installed {library}'s registry. "
        f"Upgrade {library}, or build the network yourself and pass backbone=."
    )


def candidates(network: nn.Module) -> Iterator[Recipe]:
    """Yield recipes that may rebuild a wrapped model's backbone. The caller must verify them."""
    if isinstance(network, nn.Sequential) and is_timm(getattr(network, "features", network)):
        yield from _timm_candidates(network.get_submodule("features"), {"num_classes": 0})
    elif is_timm(network):
        yield from _timm_candidates(network, {"num_classes": 2})
    elif type(network).__module__.startswith("torchvision.models."):  # A subclass may differ.
        yield from _torchvision_candidates(network)


def _timm_candidates(network: nn.Module, base: dict[str, Any]) -> Iterator[Recipe]:
    name = getattr(network, "pretrained_cfg", {}).get("architecture")
    base = {**base, "in_chans": likely_shape(network)[0]}
    sizes: list[dict[str, Any]] = [{}]
    if size := fixed_size(network):
        sizes.append({"img_size": size})
        if patch := getattr(getattr(network, "patch_embed", None), "patch_size", None):
            sizes.append({"img_size": size, "patch_size": patch})
    pools = [getattr(network, "global_pool", None)]
    pools += [getattr(part, "pool_type", None) for part in reversed(list(network.modules()))]
    poolings = [{}, *[{"global_pool": pool} for pool in pools if isinstance(pool, str)][:1]]
    for sizing, pooling in product(sizes, poolings):
        yield {"library": "timm", "name": name, "arguments": {**base, **sizing, **pooling}}


def _torchvision_candidates(network: nn.Module) -> Iterator[Recipe]:
    arguments: dict[str, Any] = {}
    if is_torchvision(network, "GoogLeNet", "Inception3"):
        arguments = {
            "transform_input": network.transform_input,
            "init_weights": False,
            "aux_logits": False,
        }
    if is_torchvision(network, "VisionTransformer"):
        arguments = {"image_size": network.image_size}
    for name in torchvision_family(network):
        yield {"library": "torchvision", "name": name, "arguments": arguments}


def may_fit(recipe: Recipe, network: nn.Module) -> bool:
    """Return whether the shapes agree, which spares building gigabytes of other variants."""
    if recipe["library"] != "torchvision":
        return True
    theirs = variant_shapes(recipe["name"], **recipe["arguments"])
    return weight_shapes(network)[:-2] == theirs[:-2]  # The last two are the head's.


def torchvision_family(network: nn.Module) -> list[str]:
    """Return the names that a torchvision network may have, since it does not know its own."""
    from torchvision import models

    modules = {kind.__module__ for kind in type(network).__mro__}
    names = models.list_models(models)
    return [name for name in names if models.get_model_builder(name).__module__ in modules]


def weight_shapes(network: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in network.parameters() if not nn.parameter.is_lazy(weight)]


@cache
def variant_shapes(name: str, **arguments: Any) -> list[torch.Size]:
    """Return the shapes of the weights of torchvision's network of this name."""
    from torchvision import models

    with torch.random.fork_rng(devices=[]), _WithoutWeights():
        return weight_shapes(models.get_model(name, **arguments))


class _WithoutWeights(TorchFunctionMode):
    """Builds layers without memory. On the meta device, RegNet cannot compute its widths."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        return func(*args, **(kwargs | {"device": "meta"} if func is torch.empty else kwargs))
