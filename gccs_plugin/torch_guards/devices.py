"""Working on an accelerator without making the host wait for it."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without waiting for it where that is safe.

    Only a copy from the host can be used before it has arrived, and on MPS not even that.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]` without a wait, for a mask or indices on the host."""
    indices = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    return tensor.index_select(0, sent(indices, tensor.device))


def assert_later(valid: Tensor, message: str) -> None:
    """Fail once the device gets to this check.

    Some devices cannot, so the caller must also make its result NaN.
    """
    if valid.device.type not in ("mps", "meta"):
        torch._assert_async(valid.all(), message)


def device_name(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    return name_of(device)


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the hardware computes in bf16, which is slower than fp32 if emulated."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether memory ran out. MPS and the CPU say so only in a plain RuntimeError."""
    said = any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
