"""Holds the advice that ends a warning, which depends on how the audit was started."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Advice:
    """Says what to do about misleading gradients, and what a weak model may need."""

    on_gradients: str = "Pass a smooth version of the model as surrogate=."
    on_input: str = (
        "an unusual normalisation (normalize=, or --mean and --std) or another class order "
        "(classes=, or --classes)"
    )


# A table takes no surrogate, but its user has the model's code.
TABLE_ADVICE = Advice(
    "If a step has no gradient, give it one, as in x + (step(x.detach()) - x).detach(). An attack "
    "of your own can join the worst case, as --attacks module:function.",
    "more --epochs; a --checkpoint may need --mean and --std, or --classes",
)
