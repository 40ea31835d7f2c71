"""ART and torchattacks for any PyTorch classifier, whether or not it uses GCCS.

An attack leaves the model's weights, buffers, modes, `requires_grad` and `.grad` as they were.
"""

from .attacks.library import attack
from .toolkits import to_art, to_torchattacks

__all__ = ["attack", "to_art", "to_torchattacks"]
