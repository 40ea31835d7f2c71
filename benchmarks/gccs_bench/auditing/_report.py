"""What an audit returns."""

from dataclasses import dataclass, field

from torch import Tensor

from ..statistics import Comparison, Interval, accuracy_interval, paired_difference


@dataclass(frozen=True, eq=False)
class AuditReport:
    """Accuracies are fractions of all the images.

    Attributes:
        eps: The budget.
        norm: "linf" or "l2".
        correct: For each image, whether the model is right on it as it is.
        survived: For each image, whether the model stayed right under every attack.
        by_attack: The accuracy left after each attack, in the order in which they ran.
        adversarial: The worst version found of each image. Accuracy on these is `robust`.
        warnings: Signs that the figure is not real; empty for a sound model.
    """

    eps: float
    norm: str
    correct: Tensor = field(repr=False)
    survived: Tensor = field(repr=False)
    by_attack: dict[str, float]
    adversarial: Tensor = field(repr=False)
    warnings: list[str]
    _images: str = field(repr=False)

    @property
    def clean(self) -> float:
        return int(self.correct.sum()) / len(self.correct)

    @property
    def robust(self) -> float:
        """An upper bound on the true robust accuracy, not a certificate."""
        return int(self.survived.sum()) / len(self.survived)

    @property
    def clean_interval(self) -> Interval:
        return accuracy_interval(self.correct.numpy())

    @property
    def robust_interval(self) -> Interval:
        return accuracy_interval(self.survived.numpy())

    def __str__(self) -> str:
        stages = ", ".join(f"{name} {left:.1%}" for name, left in self.by_attack.items())
        lines = [
            f"{len(self.correct)} images, {self.norm} eps {self.eps:.4g}, 95% intervals",
            "clean       {:.1%} ({:.1%} to {:.1%})".format(self.clean, *self.clean_interval),
            "worst case  {:.1%} ({:.1%} to {:.1%})".format(self.robust, *self.robust_interval),
            f"left after  {stages or 'no attack'}",
        ]
        return "\n".join([*lines, *(f"WARNING {warning}" for warning in self.warnings)])


def compare(first: AuditReport, second: AuditReport) -> Comparison:
    """The first report's worst-case accuracy minus the second's, paired image by image."""
    if first._images != second._images:
        raise ValueError("A paired comparison needs the same images and labels, in the same order.")
    if (first.eps, first.norm) != (second.eps, second.norm):
        raise ValueError(
            f"The reports have different budgets: {first.norm} {first.eps:g} and "
            f"{second.norm} {second.eps:g}."
        )
    return paired_difference(first.survived.numpy(), second.survived.numpy())
