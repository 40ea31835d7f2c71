"""The Gaussian class-conditional simplex (GCCS) loss and Voronoi head for any classifier.

Importing this package imports no attack toolkit. `gccs_plugin.__version__` is the release.
"""

from importlib.metadata import PackageNotFoundError, version

from .adversarial.robust_loss import robust_loss
from .checkpoint import load, save
from .classifier import GCCSClassifier
from .loss import GCCSLoss
from .simplex import Simplex, VoronoiHead
from .wrapping import wrap

try:
    __version__ = version("gccs-plugin")
except PackageNotFoundError:  # This is a source tree that is not installed.
    __version__ = "0+unknown"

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
