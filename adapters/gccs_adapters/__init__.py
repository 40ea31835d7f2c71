"""ART and torchattacks for any PyTorch classifier, GCCS or not."""

from ._attack import attack
from .toolkits import to_art, to_torchattacks

__all__ = ["attack", "to_art", "to_torchattacks"]
