"""How far an image is from being misclassified."""

import math

from torch import Tensor


def competing_outputs(z: Tensor, labels: Tensor) -> Tensor:
    """Return `z` with the output of each row's own class at minus infinity."""
    return z.scatter(1, labels[:, None], -math.inf)


def margins(
    z: Tensor, labels: Tensor, competitors: Tensor | None = None, *, softness: float = 0.0
) -> Tensor:
    """Return a competing class's output less the true one's, which is positive for a mistake.

    That is the best other class, unless `competitors` names it. `softness` softens the maximum.
    """
    if competitors is not None:
        competitor = z.gather(1, competitors[:, None]).squeeze(1)
    elif softness:
        competitor = softness * (competing_outputs(z, labels) / softness).logsumexp(dim=1)
    else:
        competitor = competing_outputs(z, labels).amax(dim=1)
    return competitor - z.gather(1, labels[:, None]).squeeze(1)
