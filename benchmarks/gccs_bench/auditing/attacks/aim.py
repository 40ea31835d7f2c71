"""The attacker's goal for each image, and the margin that measures progress towards it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gccs_plugin.threat_models.margins import margins
from gccs_plugin.torch_guards.devices import sent


@dataclass(frozen=True)
class Aim:
    """The attacker wants any class but the one in `classes`, or that class if it is targeted.

    Attributes:
        competitors: The wrong class that an untargeted run moves towards. Without it, the run
            follows whichever wrong class has the highest logit.
        dual_weights: In a targeted attack, the weight of each other class in the margin. Without
            them, only the highest counts.
        softness: Above zero, a log-sum-exp at this temperature replaces the highest wrong logit.
            At 1, the margin's gradient has the direction of cross-entropy's, and never underflows.
    """

    classes: Tensor
    is_targeted: bool = False
    competitors: Tensor | None = None
    dual_weights: Tensor | None = None
    softness: float = 0.0

    def __getitem__(self, rows: Tensor | slice) -> "Aim":
        return self._with_each(lambda tensor: tensor[rows])

    def on(self, device: torch.device) -> "Aim":
        return self._with_each(lambda tensor: sent(tensor, device))

    def towards(self, competitors: Tensor | None) -> "Aim":
        return self if self.is_targeted else replace(self, competitors=competitors)

    def margins(self, z: Tensor) -> Tensor:
        """Return one value for each image, which is above zero where the attack has succeeded."""
        if self.dual_weights is not None:
            return z.gather(1, self.classes[:, None])[:, 0] - (self.dual_weights * z).sum(dim=1)
        if self.is_targeted:
            return -margins(z, self.classes, softness=self.softness)
        return margins(z, self.classes, self.competitors, softness=self.softness)

    def is_met(self, predictions: Tensor) -> Tensor:
        return predictions == self.classes if self.is_targeted else predictions != self.classes

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "Aim":
        competitors, weights = (
            None if tensor is None else change(tensor)
            for tensor in (self.competitors, self.dual_weights)
        )
        return Aim(change(self.classes), self.is_targeted, competitors, weights, self.softness)
