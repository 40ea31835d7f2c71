"""The device that a process works on, and its kernels."""

import os
from contextlib import AbstractContextManager, nullcontext

import torch

from gccs_plugin.torch_guards.kernels import deterministic


def chosen_kernels(repeat_exactly: bool) -> AbstractContextManager[None]:
    return deterministic() if repeat_exactly else nullcontext()


def chosen_device(name: str | None) -> torch.device:
    """Without an index, each of a host's processes takes a device of its own."""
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
