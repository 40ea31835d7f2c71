"""Chooses the device that a process works on, and its kernels."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext

import torch

from gccs_plugin.torch_guards.kernels import deterministic


def chosen_kernels(repeat_exactly: bool) -> AbstractContextManager[None]:
    return deterministic() if repeat_exactly else nullcontext()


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


def device_identity(device: torch.device) -> str:
    """Return a name that is the same in two processes only if they use the same accelerator."""
    if device.type == "cuda":  # A scheduler may show each process its own GPU as cuda:0.
        return str(torch.cuda.get_device_properties(device).uuid)
    return f"{socket.gethostname()}/{device}"
