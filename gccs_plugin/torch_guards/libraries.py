"""Telling timm's, torchvision's and Hugging Face's networks apart, without importing them."""

from torch import nn

from .modules import first_convolution


def is_timm(module: nn.Module) -> bool:
    return hasattr(module, "get_classifier") and hasattr(module, "reset_classifier")


def is_torchvision(module: nn.Module, *class_names: str) -> bool:
    """With `class_names`, it must also be of one of those classes."""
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
    """The outermost of those libraries' networks in `module`, which may itself be one."""
    # vars(), because an adapter passes attributes on from the network inside it.
    if vars(module).get("pretrained_cfg") or is_hugging_face(module):
        return [module]
    stem = first_convolution(module) if is_torchvision(module) else None
    if stem is not None and stem.in_channels in (1, 3):  # Or it is only one of their blocks.
        return [module]
    inside = (network for child in module.children() for network in stock_networks(child))
    return list(dict.fromkeys(inside))
