"""How far an image is from being misclassified."""

import math

from torch import Tensor


def competing_outputs(z: Tensor, labels: Tensor) -> Tensor:
    """`z`, with each row's own class at minus infinity."""
    return z.scatter(1, labels[:, None], -math.inf)


def margins(
    z: Tensor, labels: Tensor, competitors: Tensor | None = None, *, softness: float = 0.0
) -> Tensor:
    """A competing class's output minus the true class's: above zero where the model is wrong.

    That is the best other class, unless `competitors` names it. `softness` softens the maximum.
    """
    if competitors is not None:
        competitor = z.gather(1, competitors[:, None]).squeeze(1)
    elif softness:
        competitor = softness * (competing_outputs(z, labels) / softness).logsumexp(dim=1)
    else:
        competitor = competing_outputs(z, labels).amax(dim=1)
    return competitor - z.gather(1, labels[:, None]).squeeze(1)
