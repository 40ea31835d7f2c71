"""The batch size at which the audit starts, before any lack of memory halves it."""

from contextlib import suppress

import torch
from torch import Tensor, nn

# A batch of up to this many images is taken to fit, without a look at its activations.
SMALL_BATCH = 12
# A batch's activations may take these bytes. A process that asks a CPU for too much is usually
# killed, with no error to recover from. An accelerator says so, and the batch is then halved.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**30, 2**33
# Up to these shares of those bytes, a call costs mainly its overhead, so more images are free.
_CPU_FREE_SHARE, _ACCELERATOR_FREE_SHARE = 1 / 1024, 1 / 16
# Where a model's activations cannot be seen, they are taken to be this many times its input.
_LEAST_PER_VALUE = 40


def usual_batch(device: torch.device) -> int:
    return 128 if device.type == "cpu" else 2048


def largest_batch(device: torch.device, bytes_per_image: int) -> int:
    return max(2, (_CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES) // bytes_per_image)


def free_batch(device: torch.device, bytes_per_image: int) -> int:
    share = _CPU_FREE_SHARE if device.type == "cpu" else _ACCELERATOR_FREE_SHARE
    return min(round(share * largest_batch(device, bytes_per_image)), usual_batch(device) // 4)


def activation_bytes(network: nn.Module, images: Tensor) -> int:
    """Return the bytes that a backward pass needs kept for each image."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    # The model's faults are reported where it first runs plainly.
    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(keep, lambda same: same):
        network(images.clone().requires_grad_())
    return sum(kept.values()) // len(images) or _LEAST_PER_VALUE * images[0].nbytes
