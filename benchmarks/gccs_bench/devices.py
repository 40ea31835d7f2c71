"""Choosing the device that a command runs on, and the kernels that it may use."""

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch


def chosen_device(name: str | None) -> torch.device:
    """Return the named device. Without an index, a host's processes take its devices in turn."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or kind != present.type:
        raise ValueError(
            f"--device takes cpu, cuda, mps or another of PyTorch's accelerators; got {name!r}. "
            f"Here PyTorch sees {present.type if present else 'none'}."
        )
    found = torch.accelerator.device_count()
    if index and not (index.isdecimal() and int(index) < found):
        raise ValueError(f"--device {name}: PyTorch sees {found} of them, numbered from 0.")
    number = int(index) if index else int(os.environ.get("LOCAL_RANK", 0)) % found
    if found > 1:
        torch.accelerator.set_device_index(number)  # Toolkits and collectives use the current one.
    return torch.device(kind, number)


def device_name(device: torch.device) -> str:
    name_of = getattr(torch.get_device_module(device), "get_device_name", str)
    return name_of(device)


def device_identity(device: torch.device) -> str:
    """Return a name that is the same in two processes only if they use the same accelerator."""
    if device.type == "cuda":  # A scheduler may show each process its own GPU as cuda:0.
        return str(torch.cuda.get_device_properties(device).uuid)
    return f"{socket.gethostname()}/{device}"


def has_native_bf16(device: torch.device) -> bool:
    """Return whether the hardware computes in bf16, which is slower than fp32 if emulated."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def chosen_kernels(*, repeat_exactly: bool) -> AbstractContextManager[None]:
    return deterministic() if repeat_exactly else nullcontext()


@contextmanager
def deterministic() -> Iterator[None]:
    """Allow only deterministic kernels inside the block, and name an operation that has none."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its start.
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, lacks, _ = str(error).partition(" does not have a deterministic implementation")
        if not lacks:
            raise
        raise ValueError(f"PyTorch has no deterministic kernel for {operation}.") from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
