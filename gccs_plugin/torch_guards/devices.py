"""Working on an accelerator without making the host wait for it."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Only a copy from the host is safe to use before it has arrived, and not even that on MPS."""
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`, for a mask or indices on the host."""
    indices = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    return tensor.index_select(0, sent(indices, tensor.device))


def assert_later(valid: Tensor, message: str) -> None:
    """Fail when the device gets there. Not all can, so a caller must also make its result NaN."""
    if valid.device.type not in ("mps", "meta"):
        torch._assert_async(valid.all(), message)


def device_name(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    return name_of(device)


def has_native_bf16(device: torch.device) -> bool:
    """Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def is_out_of_memory(error: BaseException) -> bool:
    """MPS and the CPU's allocator raise a plain RuntimeError."""
    said = any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator"))
    return said or isinstance(error, torch.OutOfMemoryError | MemoryError)
