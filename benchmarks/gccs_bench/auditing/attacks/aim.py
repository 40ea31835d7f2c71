"""What an attacker wants for each image."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gccs_plugin.threat_models.margins import margins
from gccs_plugin.torch_guards.devices import sent


@dataclass(frozen=True)
class Aim:
    """Any class but the one in `classes`, or that very class if the aim is targeted."""

    classes: Tensor
    is_targeted: bool = False
    competitors: Tensor | None = None  # The class that an untargeted run heads for.
    prices: Tensor | None = None  # Weights of a target's rivals, in place of the strongest alone.

    def __getitem__(self, rows: Tensor | slice) -> "Aim":
        return self._with_each(lambda tensor: tensor[rows])

    def on(self, device: torch.device) -> "Aim":
        return self._with_each(lambda tensor: sent(tensor, device))

    def towards(self, competitors: Tensor | None) -> "Aim":
        return self if self.is_targeted else replace(self, competitors=competitors)

    def margins(self, z: Tensor) -> Tensor:
        """Above zero where the attacker has won."""
        if self.prices is not None:
            return z.gather(1, self.classes[:, None])[:, 0] - (self.prices * z).sum(dim=1)
        if self.is_targeted:
            return -margins(z, self.classes)
        return margins(z, self.classes, self.competitors)

    def is_met(self, predictions: Tensor) -> Tensor:
        return (predictions == self.classes) == self.is_targeted

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "Aim":
        optional = (None if one is None else change(one) for one in (self.competitors, self.prices))
        return Aim(change(self.classes), self.is_targeted, *optional)
