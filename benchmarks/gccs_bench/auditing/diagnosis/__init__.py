"""Signs that a model's gradients mislead, or that a figure is not real."""
