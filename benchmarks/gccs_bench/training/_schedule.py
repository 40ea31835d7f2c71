"""The learning rate over a run, and the precision that suits a device."""

import math
from typing import Literal

import torch

_WARM_UP_SHARE = 0.1


def fastest_precision(device: torch.device) -> Literal["fp32", "bf16"]:
    """bf16 only where the hardware has it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def rate_factor(progress: float, kind: str = "cosine") -> float:
    """A linear warm-up and half a cosine down to zero, or two steps down by a factor of ten."""
    if kind == "steps":
        return 0.1 ** ((progress >= 1 / 2) + (progress >= 3 / 4))
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2
