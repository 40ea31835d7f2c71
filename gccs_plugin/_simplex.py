"""The class targets, and the Voronoi decision among them."""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .arguments.checks import check_count, check_number, describe
from .defaults import DEFAULT_MEAN, DEFAULT_STD
from .threat_models.margins import margins
from .torch_guards.devices import sent

TARGETS_KEY = "_extra_state"  # In a head's state dict.


@dataclass(frozen=True)
class Simplex:
    """Class i has the target N(target_mean * e_i, target_std**2 * I)."""

    num_classes: int
    _: KW_ONLY
    target_mean: float = DEFAULT_MEAN
    target_std: float = DEFAULT_STD

    def __post_init__(self) -> None:
        # Stored as plain Python numbers, so that NumPy scalars can go into a checkpoint.
        object.__setattr__(self, "num_classes", check_count("num_classes", self.num_classes, 2))
        for name in ("target_mean", "target_std"):
            object.__setattr__(self, name, check_number(name, getattr(self, name)))

    def centres(self, labels: Tensor | None = None) -> Tensor:
        """One row for each label's centre; all of them, as a D×D matrix, by default."""
        if labels is None:
            labels = torch.arange(self.num_classes)
        return nn.functional.one_hot(labels.long(), self.num_classes) * self.target_mean


class VoronoiHead(nn.Module):
    """The nearest-centre decision. It has no parameters and stores no centres."""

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
        """Euclidean distance from each output to each centre, (N, D)."""
        dtype = torch.promote_types(self(z).dtype, torch.float32)
        squares = z.to(dtype).square()
        # Leaving the largest square out of the sum keeps the precision near a centre.
        largest, position = squares.max(dim=1, keepdim=True)
        rest = squares.scatter(1, position, 0.0).sum(dim=1, keepdim=True)
        off_axis = (rest + largest - squares).scatter(1, position, rest)
        squared = off_axis + (z.to(dtype) - self.simplex.target_mean).square()
        return squared.clamp_min(torch.finfo(dtype).tiny).sqrt()

    def predict(self, z: Tensor) -> Tensor:
        """The index of the nearest centre, (N,)."""
        return self(z).argmax(dim=1)

    def margin(self, z: Tensor, labels: Tensor | None = None) -> Tensor:
        """Distance to the nearest wall of each label's cell (default: the predicted one), (N,).

        Outside that cell it is minus the distance to the wall that was crossed furthest.
        """
        own = self.predict(z) if labels is None else sent(labels, z.device).long()
        return -margins(self(z), own) / math.sqrt(2)

    def get_extra_state(self) -> Tensor:
        """Not a buffer, which `half()` would round. A tensor, since safetensors takes no other."""
        targets = self.simplex.target_mean, self.simplex.target_std
        return torch.tensor(targets, dtype=torch.float64, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        mean, std = state.tolist()
        self.simplex = replace(self.simplex, target_mean=mean, target_std=std)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(prefix + TARGETS_KEY, self.get_extra_state())  # 0.1 stored no targets.
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return repr(self.simplex)
