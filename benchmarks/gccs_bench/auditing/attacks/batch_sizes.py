"""How many images a call of the model should have."""

from contextlib import suppress

import torch
from torch import Tensor, nn

SMALL_BATCH = 12  # It is taken to fit, without a look at the activations.
# Of activations. A process that asks a CPU for too much is usually killed, with no error to
# recover from. An accelerator that has less says so, and the batch is halved.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**30, 2**33
_LEAST_PER_VALUE = 40  # For a model whose activations cannot be seen.
_FREE_SHARE = 1 / 1024, 1 / 16  # Of those bytes. Up to there, a call costs mainly its overhead.


def usual_batch(device: torch.device) -> int:
    return 128 if device.type == "cpu" else 2048


def largest_batch(device: torch.device, bytes_per_image: int) -> int:
    return max(2, (_CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES) // bytes_per_image)


def free_batch(device: torch.device, bytes_per_image: int) -> int:
    share = _FREE_SHARE[device.type != "cpu"]
    return min(round(share * largest_batch(device, bytes_per_image)), usual_batch(device) // 4)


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
