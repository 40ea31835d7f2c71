"""How long, how fast and in what precision a model trains."""

import math
from dataclasses import dataclass

import torch

# The learning rate and weight decay that suit cross-entropy.
OPTIMIZERS = {"adamw": (2e-3, 0.05), "sgd": (0.1, 5e-4)}
_WARM_UP_SHARE = 0.1


@dataclass(frozen=True)
class Schedule:
    epochs: int | float  # With a fraction, the last epoch stops early.
    batch_size: int = 128
    optimizer: str = "adamw"
    learning_rate: float = OPTIMIZERS["adamw"][0]
    weight_decay: float = OPTIMIZERS["adamw"][1]
    augmentation: str = "none"
    precision: str = "fp32"

    def steps_per_epoch(self, images: int) -> int:
        # Batches are of nearly equal size: a last one of one image would crash batch norm.
        return max(1, min(math.ceil(images / self.batch_size), images // 2))


def fastest_precision(device: torch.device) -> str:
    """bf16 only where the hardware has it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def rate_factor(progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2
