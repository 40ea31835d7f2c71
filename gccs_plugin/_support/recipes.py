"""Recipes: a name and a few arguments that rebuild a timm or torchvision backbone."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from torch import nn

from .files import check_classes, check_image_shape, outline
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
    elif is_torchvision(network):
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
    from torchvision import models

    arguments: dict[str, Any] = {}
    if is_torchvision(network, "GoogLeNet", "Inception3"):
        arguments = {
            "transform_input": network.transform_input,
            "init_weights": False,
            "aux_logits": False,
        }
    if is_torchvision(network, "VisionTransformer"):
        arguments = {"image_size": network.image_size}
    # A torchvision model does not know its own name, so try its siblings.
    for name in models.list_models(models):
        if models.get_model_builder(name).__module__ == type(network).__module__:
            yield {"library": "torchvision", "name": name, "arguments": arguments}


def may_fit(recipe: Recipe, network: nn.Module) -> bool:
    """Return whether the shapes agree, which spares building gigabytes of other variants."""
    if recipe["library"] != "torchvision":
        return True
    sibling = outline(lambda: build(recipe))
    if sibling is None:
        return True
    ours, theirs = ([weight.shape for weight in net.parameters()] for net in (network, sibling))
    return len(ours) == len(theirs) and ours[:-2] == theirs[:-2]  # All but the head.
