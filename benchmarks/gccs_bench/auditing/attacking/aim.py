"""What an attacker wants for each image."""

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

    def __getitem__(self, rows: Tensor | slice) -> "Aim":
        competitors = None if self.competitors is None else self.competitors[rows]
        return Aim(self.classes[rows], self.is_targeted, competitors)

    def towards(self, competitors: Tensor | None) -> "Aim":
        return self if self.is_targeted else replace(self, competitors=competitors)

    def on(self, device: torch.device) -> "Aim":
        competitors = None if self.competitors is None else sent(self.competitors, device)
        return Aim(sent(self.classes, device), self.is_targeted, competitors)

    def margins(self, z: Tensor) -> Tensor:
        """Above zero where the attacker has won."""
        if self.is_targeted:
            return -margins(z, self.classes)
        return margins(z, self.classes, self.competitors)

    def is_met(self, predictions: Tensor) -> Tensor:
        return (predictions == self.classes) == self.is_targeted
