"""Inspecting and running someone else's network without changing it."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from .checks import describe


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype in which `module` takes its input."""
    for tensor in chain(module.parameters(), module.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch to train or eval mode, then give each submodule its own mode back."""
    # A frozen TorchScript module has no mode.
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    if any(mode != training for _, mode in modes):
        set_mode(module, training=training)
    try:
        yield
    finally:
        # This goes through train(), parents first, since some layers clear their caches there.
        for part, mode in modes:
            if part.training != mode:
                set_mode(part, training=mode)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Turn off `requires_grad` for the module's parameters inside the block."""
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad = False
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad = True


def set_mode(module: nn.Module, *, training: bool) -> None:
    """Switch to train or eval mode, even if a part of the module refuses to."""
    try:
        module.train(training)
    except NotImplementedError:  # A graph from torch.export has one fixed mode.
        module.training = training
        for child in module.children():
            set_mode(child, training=training)


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)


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


def tensors_in(values: object) -> Iterator[Tensor]:
    """Yield the tensors in any nesting of dicts, lists and tuples."""
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, Mapping | list | tuple):
        for value in values.values() if isinstance(values, Mapping) else values:
            yield from tensors_in(value)


_USUAL_KEYS = ("logits", "logit", "out", "output", "scores")


def logits_in(output: object, model: nn.Module) -> Tensor:
    """Return the logits from a tensor, an object with `.logits`, a dict or a tuple."""
    if isinstance(output, Tensor):
        return output
    if isinstance(named := getattr(output, "logits", None), Tensor):
        return named
    found = describe(output)
    if isinstance(output, Mapping):
        if key := next((key for key in _USUAL_KEYS if key in output), None):
            return logits_in(output[key], model)
        output, found = list(output.values()), f"a dict with the keys {list(output)}"
    if isinstance(output, tuple | list):
        tensors = [part for part in output if isinstance(part, Tensor) and part.is_floating_point()]
        rows = [part for part in tensors if part.ndim == 2] or [t for t in tensors if t.ndim == 1]
        if rows and (chosen := _likeliest(rows, model)) is not None:
            return chosen
        found += f" that holds {' and '.join(map(describe, output))}"
    raise ValueError(
        f"Cannot tell where the logits are: the model returned {found}. Return them alone, or "
        "under the name 'logits'."
    )


def _likeliest(candidates: list[Tensor], model: nn.Module) -> Tensor | None:
    """Choose the logits among several tensors, or return None if that is unclear.

    Logits usually come first, and are narrower than features. Where those two signs disagree, the
    width of the last layer decides.
    """
    first, narrowest = candidates[0], min(candidates, key=lambda part: part.shape[1:])
    if first is narrowest:
        return first
    widths = [part.out_features for part in model.modules() if isinstance(part, nn.Linear)]
    return next((part for part in (first, narrowest) if [part.shape[1]] == widths[-1:]), None)


_NEAR_BOUND = 0.7  # A fresh layer's largest weight exceeds this fraction of the initial bound.


def load_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Load a plain dict of weights, adding the layers' versions that MNASNet insists on."""
    versioned = network.state_dict()
    versioned.clear()
    versioned.update(weights)
    network.load_state_dict(versioned)


@torch.no_grad()
def is_untrained(network: nn.Module) -> bool:
    """Return whether some layer is clearly as it was initialised, and none is clearly not."""
    found = False
    for part in network.modules():
        weight, bias = map(dict(part.named_parameters(recurse=False)).get, ("weight", "bias"))
        if weight is None or nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel():
            continue
        if weight.ndim == 1:  # A normalisation layer's scales start out equal.
            if (weight != weight[0]).any():
                return False
            found = True
        elif _has_default_spread(weight):
            found = True
        elif bias is not None and bias.any():  # Other schemes start a bias at zero.
            return False
    return found


def _has_default_spread(weight: Tensor) -> bool:
    """Return whether the weights fill PyTorch's initial range of ±1/√fan_in and stay in it."""
    return _NEAR_BOUND < float(weight.abs().max()) * weight[0].numel() ** 0.5 <= 1 + 1e-6


def fixed_size(backbone: nn.Module) -> tuple[int, int] | None:
    """Return the image size that a transformer was built for. pretrained_cfg ignores img_size."""
    for part in backbone.modules():
        size = getattr(part, "img_size", None) or getattr(part, "image_size", None)
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def likely_shape(backbone: nn.Module) -> tuple[int, int, int]:
    """Return an image shape that a library's backbone accepts, for a trial run."""
    stock = (part for part in backbone.modules() if hasattr(part, "pretrained_cfg"))
    backbone = next(stock, backbone)
    declared = (getattr(backbone, "pretrained_cfg", None) or {}).get("input_size", (3, 224, 224))
    stem = first_convolution(backbone)
    channels = getattr(backbone, "in_chans", None) or (stem.in_channels if stem else declared[0])
    height, width = fixed_size(backbone) or declared[1:]
    return channels, height, width


def warn_if_pixels_ignored(backbone: nn.Module, size: Sequence[int]) -> None:
    """Warn if the patch size does not divide the image size, so that some pixels are unused."""
    stem = first_convolution(backbone)
    if stem is None or stem.kernel_size != stem.stride or stem.padding not in ((0, 0), "valid"):
        return
    if any(getattr(part, "dynamic_img_pad", False) for part in backbone.modules()):
        return
    (height, width), (rows, columns) = size, stem.kernel_size
    seen = (height - height % rows) * (width - width % columns)
    if 0 < seen < height * width:
        warnings.warn(
            f"{rows}×{columns} patches ignore {1 - seen / (height * width):.0%} of a "
            f"{height}×{width} image. No attack can use those pixels, which flatters robustness. "
            "Choose a patch size that divides the image size.",
            stacklevel=3,
        )
