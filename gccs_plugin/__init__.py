"""The Gaussian class-conditional simplex (GCCS) loss and Voronoi head for any classifier."""

from ._checkpoint import load, save
from ._classifier import GCCSClassifier
from ._loss import GCCSLoss
from ._robust import robust_loss
from ._simplex import Simplex, VoronoiHead
from ._wrap import wrap

__all__ = [
    "GCCSClassifier",
    "GCCSLoss",
    "Simplex",
    "VoronoiHead",
    "load",
    "robust_loss",
    "save",
    "wrap",
]
