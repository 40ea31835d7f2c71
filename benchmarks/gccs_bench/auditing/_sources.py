"""The gradients that an attack can follow."""

from dataclasses import replace

from gccs_plugin.threat_models.norms import Norm

from .attacks.gradient_source import GradientSource
from .attacks.model import ModelUnderAttack
from .attacks.schedule import AVERAGED, BYPASS, PATHS, TRANSFER
from .attacks.shortcuts import Network
from .diagnosis.gradient_check import Diagnosis

_BLUR = 0.25  # Of the change that the budget allows in every value at once.


def own_source(model: ModelUnderAttack) -> GradientSource:
    return GradientSource(model, draws=model.draws)


def indirect_sources(
    model: ModelUnderAttack,
    diagnosis: Diagnosis,
    surrogate: Network | None,
    norm: Norm,
    eps: float,
    draws: int,
) -> dict[str, list[GradientSource]]:
    """The ways around the model's own gradient, by the names of their stages."""
    own, sources = own_source(model), {}
    if surrogate:
        sources[TRANSFER] = [replace(own, stand_in=surrogate)]
    if diagnosis.bypassed:
        sources[BYPASS] = [replace(own, stand_in=diagnosis.bypassed)]
    if diagnosis.paths:
        sources[PATHS] = [replace(own, stand_in=path) for path in diagnosis.paths]
    if diagnosis.needs_averaging:
        blur = max(_BLUR * norm.spread_evenly(eps, model.x[0].numel()), diagnosis.step)
        averaged = replace(own, stand_in=diagnosis.bypassed, draws=2 * draws, blur=blur)
        sources[AVERAGED] = [averaged]
    return sources
