"""The gradients that an attack can follow where the model's own may mislead."""

from dataclasses import replace

from gccs_plugin.adversarial.norms import Norm

from .attacks.gradient import GradientSource, own_source
from .attacks.model import ModelUnderAttack, Network
from .attacks.schedule import AVERAGED, BYPASS, PATHS, TRANSFER
from .diagnosis import Diagnosis

# A rough gradient is averaged over points that differ by this share of what the budget allows each
# pixel. A wider average cancels coarser ripples, but also blurs the true gradient.
_BLUR = 0.25


def indirect_sources(
    model: ModelUnderAttack,
    diagnosis: Diagnosis,
    surrogate: Network | None,
    norm: Norm,
    eps: float,
    draws: int,
) -> dict[str, list[GradientSource]]:
    """Return the ways around the model's own gradient, by the names of their stages."""
    own, sources = own_source(model), {}
    if surrogate:
        sources[TRANSFER] = [replace(own, surrogate=surrogate)]
    if diagnosis.bypassed:
        sources[BYPASS] = [replace(own, surrogate=diagnosis.bypassed)]
    if diagnosis.paths:
        sources[PATHS] = [replace(own, surrogate=path) for path in diagnosis.paths]
    if diagnosis.needs_averaging:
        blur = max(_BLUR * norm.spread_evenly(eps, model.x[0].numel()), diagnosis.step)
        sources[AVERAGED] = [replace(own, surrogate=diagnosis.bypassed, draws=2 * draws, blur=blur)]
    return sources
