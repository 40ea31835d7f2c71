"""What an attacker may do, and the check that it did no more."""

from dataclasses import dataclass

from torch import Tensor

from gccs_plugin.arguments.checks import describe
from gccs_plugin.threat_models.norms import Norm


class AttackError(RuntimeError):
    """Raised when an attack fails or exceeds its budget. The message names the attack."""


@dataclass(frozen=True)
class Threat:
    norm: Norm
    eps: float

    def __str__(self) -> str:
        return f"{self.norm.symbol} {self.norm.budget_text(self.eps)}"

    def allows(self, adversarial: Tensor, x: Tensor) -> Tensor:
        """Return whether each image's perturbation is within the budget."""
        return self.norm.size(adversarial - x) <= self.norm.with_rounding(self.eps, x[0].numel())

    def check(self, adversarial: Tensor, x: Tensor, source: str) -> None:
        if adversarial.shape != x.shape:
            raise AttackError(f"{source} returned {describe(adversarial)} for {describe(x)}.")
        if not ((adversarial >= 0) & (adversarial <= 1)).all():
            raise AttackError(f"{source} returned images that are NaN or outside [0, 1].")
        if not self.allows(adversarial, x).all():
            size = float(self.norm.size(adversarial - x).max())
            raise AttackError(
                f"{source} exceeded its {self.norm.name} budget: {size:g} against {self.eps:g}."
            )
