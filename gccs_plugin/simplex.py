"""The class targets, and the Voronoi decision among them."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ._support.checks import check_count, check_number, describe
from ._support.devices import to_device
from .adversarial.ascent import margins

# The mean is 70 times the std, in units that give outputs the size of ordinary logits.
DEFAULT_MEAN = 7.0
DEFAULT_STD = 0.1

# From this many classes on, the published round target is less accurate than cross-entropy.
MANY_CLASSES = 30


TARGETS_KEY = "_extra_state"  # A head's state dict holds its targets under this key.


@dataclass(frozen=True)
class Simplex:
    """Holds the class targets. Class i has the target N(target_mean * e_i, target_std**2 * I)."""

    num_classes: int
    _: KW_ONLY
    target_mean: float = DEFAULT_MEAN
    target_std: float = DEFAULT_STD

    def __post_init__(self) -> None:
        # NumPy's scalars become plain Python numbers, so that they can go into a checkpoint.
        object.__setattr__(self, "num_classes", check_count("num_classes", self.num_classes, 2))
        for name in ("target_mean", "target_std"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))

    def centres(self, labels: Tensor | None = None) -> Tensor:
        """Return each label's centre as a row. By default it returns all D of them."""
        if labels is None:
            labels = torch.arange(self.num_classes)
        return nn.functional.one_hot(labels.long(), self.num_classes) * self.target_mean


class VoronoiHead(nn.Module):
    """Assigns an output to the nearest class centre. It has no parameters."""

    def __init__(self, simplex: Simplex) -> None:
        super().__init__()
        if not isinstance(simplex, Simplex):
            raise TypeError(f"Pass a Simplex, as in VoronoiHead(Simplex(10)); got {simplex!r}.")
        self.simplex = simplex

    def forward(self, z: Tensor) -> Tensor:
        """Return `z` itself: it ranks the classes as the distances do, and keeps its gradient."""
        classes = self.simplex.num_classes
        if not isinstance(z, Tensor) or z.ndim != 2 or z.shape[1] != classes:
            raise ValueError(
                f"Expected one (N, {classes}) tensor from the network; got {describe(z)}. The "
                "network must pool its features before the head (in timm, global_pool must not "
                "be ''), and wrap's head= must name the layer that produces the output. To "
                "change the number of classes, wrap model.backbone again."
            )
        return z

    def distances(self, z: Tensor) -> Tensor:
        """Return the Euclidean distance from each output to each centre, of shape (N, D)."""
        dtype = torch.promote_types(self(z).dtype, torch.float32)
        squares = z.to(dtype).square()
        # Leaving the largest square out of the sum keeps the precision near a centre.
        largest, position = squares.max(dim=1, keepdim=True)
        rest = squares.scatter(1, position, 0.0).sum(dim=1, keepdim=True)
        off_axis = (rest + largest - squares).scatter(1, position, rest)
        squared = off_axis + (z.to(dtype) - self.simplex.target_mean).square()
        return squared.clamp_min(torch.finfo(dtype).tiny).sqrt()

    def predict(self, z: Tensor) -> Tensor:
        """Return the index of the nearest centre for each output."""
        return self(z).argmax(dim=1)

    def margin(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Return each output's distance to the nearest decision boundary of its label.

        The label is the predicted class by default. For a misclassified output, the result is minus
        the distance to the boundary that it has crossed furthest.
        """
        own = self.predict(z) if labels is None else to_device(labels, z.device).long()
        return -margins(self(z), own) / math.sqrt(2)

    def get_extra_state(self) -> Tensor:
        """Return the targets' mean and std, for the state dict.

        They are not a buffer, which `half()` would round. They are a tensor, since safetensors
        stores nothing else.
        """
        targets = self.simplex.target_mean, self.simplex.target_std
        return torch.tensor(targets, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        mean, std = state.tolist()
        self.simplex = replace(self.simplex, target_mean=mean, target_std=std)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        # A plain network's state dict has no targets, so the present ones stay.
        state.setdefault(prefix + TARGETS_KEY, self.get_extra_state())
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return repr(self.simplex)
