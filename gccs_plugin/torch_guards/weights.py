"""Loading a network's weights, and what they say about it."""

import hashlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

_NEAR_BOUND = 0.7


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


@torch.no_grad()
def is_trained(network: nn.Module) -> bool:
    """Return whether some normalisation layer's scales have moved apart."""
    named = network.named_parameters()
    scales = (weight for name, weight in named if name.rpartition(".")[2] == "weight")
    known = (weight for weight in scales if not nn.parameter.is_lazy(weight))
    return any(weight.ndim == 1 and len(weight.unique()) > 1 for weight in known)


def _has_default_spread(weight: Tensor) -> bool:
    """Return whether the weights fill PyTorch's initial range of ±1/√fan_in and stay in it."""
    return _NEAR_BOUND < float(weight.abs().max()) * weight[0].numel() ** 0.5 <= 1 + 1e-6


def weights_digest(network: nn.Module) -> str | None:
    """Return the SHA-256 of the state dict's tensors in order, or None if there are none."""
    digest, tensors = hashlib.sha256(), list(_tensors(list(network.state_dict().values())))
    for tensor in tensors:
        plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        digest.update(plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest() if tensors else None


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):  # A quantised layer packs its weights so.
        for part in value:
            yield from _tensors(part)
