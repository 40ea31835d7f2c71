"""Calibrated probabilities, outlier scores and abstention. docs/method.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ._support.checks import check_class_indices
from .adversarial.ascent import margins
from .simplex import VoronoiHead

ABSTAINED = -1
_LEAST_IMAGES = 20
# A class's radius is shrunk towards that of all classes, which counts as this many images.
_PRIOR_IMAGES = 5
_QUANTILES = 1001
# The link function gets a weak prior, since on a few images the best fit is a sharp kink.
_LINK_PRIOR_MEAN, _LINK_PRIOR_STD = (0, math.log(10), 0), (2, 2, 10)
_LINEAR_BELOW = -30  # Below this, log(softplus(u)) equals u to 13 digits.


@dataclass(frozen=True)
class Calibration:
    """Holds a calibration that was fitted on held-out images, as in Platt scaling (1999).

    It differs in its link function, which is a power of a softplus. The fields are plain numbers,
    so that they follow no device or dtype and fit in a checkpoint's config.
    """

    link: Sequence[float]  # The logarithms of the power and the slope, and the shift.
    radii: Sequence[float]  # Each class's root mean square distance from its centre.
    confidences: Sequence[float]  # Evenly spaced quantiles of the top class's log-odds.

    @classmethod
    def fit(cls, head: VoronoiHead, z: Tensor, labels: Tensor) -> "Calibration":
        """Fit a calibration to the outputs `z` for held-out images with these labels."""
        if len(z) < _LEAST_IMAGES:
            raise ValueError(f"Calibration needs at least {_LEAST_IMAGES} images; got {len(z)}.")
        if not z.isfinite().all():
            raise ValueError("Cannot calibrate: some of the model's outputs are NaN or infinite.")
        check_class_indices(labels, head.simplex.num_classes)
        link = _fitted_link(head, z, labels.long())
        distances, nearest = head.distances(z).min(dim=1)
        squares, classes = distances.square(), head.simplex.num_classes
        totals = nearest.bincount(squares, classes) + _PRIOR_IMAGES * squares.mean()
        radii = (totals / (nearest.bincount(minlength=classes) + _PRIOR_IMAGES)).sqrt()
        confidences = _log_odds(_logits(head, z, link))
        quantiles = np.quantile(confidences.numpy(), np.linspace(0, 1, _QUANTILES))
        return cls(link.tolist(), radii.tolist(), quantiles.tolist())

    def probabilities(self, head: VoronoiHead, z: Tensor) -> Tensor:
        return _logits(head, z, z.new_tensor(self.link)).softmax(dim=1)

    def ood_scores(self, head: VoronoiHead, z: Tensor) -> Tensor:
        """Return each output's distance to its nearest centre, divided by that class's radius."""
        distances, nearest = head.distances(z).min(dim=1)
        return distances / z.new_tensor(self.radii)[nearest]

    def accepted(self, head: VoronoiHead, z: Tensor, rate: float) -> Tensor:
        """Return which outputs are more confident than a share `rate` of the held-out ones."""
        threshold = np.interp(rate, np.linspace(0, 1, len(self.confidences)), self.confidences)
        return _log_odds(_logits(head, z, z.new_tensor(self.link))) >= float(threshold)


def _logits(head: VoronoiHead, z: Tensor, link: Tensor) -> Tensor:
    """Return calibrated logits. They rise with z, so the likeliest class is the nearest centre."""
    log_power, log_slope, shift = link
    u = log_slope.exp() * z / head.simplex.target_mean + shift
    curved = nn.functional.softplus(u.clamp_min(_LINEAR_BELOW)).log()
    return log_power.exp() * torch.where(u < _LINEAR_BELOW, u, curved)


def _log_odds(logits: Tensor) -> Tensor:
    """Return the top class's log-odds, which rank as its probability does but never saturate."""
    return -margins(logits, logits.argmax(dim=1), softness=1.0)


def _fitted_link(head: VoronoiHead, z: Tensor, labels: Tensor) -> Tensor:
    """Return the parameters of the link function that maximise the posterior."""
    # Labels are smoothed as in Platt scaling, or a set with no errors would give certainty.
    smoothing = 1 / (len(z) + 1)
    with torch.inference_mode(False), torch.enable_grad():
        z, labels = z.clone(), labels.clone()
        start, prior_std = z.new_tensor(_LINK_PRIOR_MEAN), z.new_tensor(_LINK_PRIOR_STD)
        link = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([link], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            logits = _logits(head, z, link)
            value = nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            value = value + ((link - start) / prior_std).square().sum() / (2 * len(z))
            value.backward()
            return value

        optimizer.step(loss)
    return link.detach()
