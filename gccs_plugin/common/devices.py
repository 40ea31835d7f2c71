"""Working on an accelerator without making the host wait for it."""

import torch
from torch import Tensor


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from the host is safe to use before it has arrived."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, for a mask or indices on the host."""
    indices = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    return tensor.index_select(0, sent(indices, tensor.device))


def is_out_of_memory(error: BaseException) -> bool:
    """MPS raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
