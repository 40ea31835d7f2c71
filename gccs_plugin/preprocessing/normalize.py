"""The layer that turns pixels in [0, 1] into a network's input."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

Statistics = tuple[Sequence[float] | Tensor | float, Sequence[float] | Tensor | float]
Numbers = tuple[float, ...]

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def checked_statistics(statistics: Statistics) -> tuple[Numbers, Numbers]:
    """Check a user's mean and std, and return them with as many numbers in each."""
    try:
        mean, std = torch.broadcast_tensors(
            *(
                torch.as_tensor(part, dtype=torch.float64, device="cpu").flatten()
                for part in statistics
            )
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            "normalize must be False or (mean, std), each one number or one for each "
            f"channel; got {statistics!r}."
        ) from error
    if not (mean.isfinite().all() and std.isfinite().all() and (std > 0).all()):
        raise ValueError(f"normalize needs a finite mean and std above 0; got {statistics!r}.")
    if mean.abs().max() > 1 or std.max() > 1:
        raise ValueError(
            f"normalize is for images in [0, 1]; got {statistics!r}. Divide statistics of "
            "0–255 pixels by 255."
        )
    return tuple(mean.tolist()), tuple(std.tolist())


class Normalize(nn.Module):
    """Computes (x - mean) / std for each channel, so that attacks see pixels in [0, 1].

    With `bgr`, the channels are reversed first.
    """

    mean: Tensor
    std: Tensor
    order: Tensor | None

    def __init__(self, mean: Numbers | Tensor, std: Numbers | Tensor, bgr: bool = False) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            column = torch.as_tensor(values, dtype=torch.float32).reshape(-1, 1, 1)
            self.register_buffer(name, column.clone())
        self.register_buffer("order", torch.tensor([2, 1, 0]) if bgr else None)

    @classmethod
    def stored_in(cls, state: Mapping[str, Tensor], prefix: str) -> "Normalize | None":
        if f"{prefix}mean" not in state or f"{prefix}std" not in state:
            return None
        return cls(state[f"{prefix}mean"], state[f"{prefix}std"], f"{prefix}order" in state)

    def forward(self, x: Tensor) -> Tensor:
        scaled = (self._reordered(self._checked(x)) - self.mean).div_(self.std)
        return scaled.to(x.dtype) if x.is_floating_point() else scaled  # Half weights need this.

    def undo(self, x: Tensor) -> Tensor:
        return self._reordered(self._checked(x) * self.std + self.mean)

    def _reordered(self, x: Tensor) -> Tensor:
        order = self.order
        return x if order is None else x.index_select(1, order)

    def _checked(self, x: Tensor) -> Tensor:
        order = self.order  # TorchScript can rule out None only for a local name.
        channels = len(self.mean) if order is None else len(order)
        if channels > 1 and (x.ndim != 4 or x.shape[1] != channels):
            raise ValueError(
                f"The normalisation is for N×{channels}×H×W images; got shape {list(x.shape)}."
            )
        return x


def normalises_itself(model: nn.Module) -> bool:
    """Return whether the model holds our normalising layer, or torchvision's."""
    return any(
        isinstance(part, Normalize)
        or (
            type(part).__name__ == "Normalize"
            and type(part).__module__.startswith("torchvision.transforms")
        )
        for part in model.modules()
    )
