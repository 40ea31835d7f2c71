"""Telling timm's, torchvision's and Hugging Face's networks apart, without importing them."""

from torch import nn

from .modules import first_convolution


def is_timm(module: nn.Module) -> bool:
    return hasattr(module, "get_classifier") and hasattr(module, "reset_classifier")


def is_torchvision(module: nn.Module, *class_names: str) -> bool:
    """Return whether this is a torchvision network, and of one of `class_names` if given."""
    return any(
        kind.__module__.startswith("torchvision.models.")
        and (not class_names or kind.__name__ in class_names)
        for kind in type(module).__mro__
    )


def is_hugging_face(module: nn.Module) -> bool:
    return any(
        kind.__name__ == "PreTrainedModel" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def stock_networks(module: nn.Module) -> list[nn.Module]:
    """Return the outermost timm, torchvision and Hugging Face networks in `module`."""
    # This reads vars() because an adapter passes attributes on from the network inside it.
    if vars(module).get("pretrained_cfg") or is_hugging_face(module):
        return [module]
    stem = first_convolution(module) if is_torchvision(module) else None
    if stem is not None and stem.in_channels in (1, 3):  # Otherwise it is only a block.
        return [module]
    inside = (network for child in module.children() for network in stock_networks(child))
    return list(dict.fromkeys(inside))
