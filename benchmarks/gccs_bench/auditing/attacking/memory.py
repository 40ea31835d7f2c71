"""How many images a CPU can take a gradient for at once."""

from contextlib import suppress

import torch
from torch import Tensor, nn

# A process that asks a CPU for too much is usually killed, with no error to recover from.
_CPU_BYTES = 2**30
_LEAST_PER_VALUE = 40  # For a model whose activations cannot be seen.


def activation_bytes(network: nn.Module, images: Tensor) -> int:
    """What a backward pass needs kept for each image."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    # The model's faults are reported where it first runs plainly.
    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(keep, lambda same: same):
        network(images.clone().requires_grad_())
    return sum(kept.values()) // len(images) or _LEAST_PER_VALUE * images[0].nbytes


def cpu_batch_size(bytes_per_image: int) -> int:
    return max(2, _CPU_BYTES // bytes_per_image)
