"""How far an image is from being misclassified."""

import math

from torch import Tensor


def rival_outputs(z: Tensor, labels: Tensor) -> Tensor:
    """`z`, with each row's own class at minus infinity."""
    return z.scatter(1, labels[:, None], -math.inf)


def margins(
    z: Tensor, labels: Tensor, rivals: Tensor | None = None, *, softness: float = 0.0
) -> Tensor:
    """A rival's output minus the true class's: above zero where the model is wrong.

    The rival is the best one unless `rivals` names it. With `softness`, it is a soft maximum.
    """
    if rivals is not None:
        rival = z.gather(1, rivals[:, None]).squeeze(1)
    elif softness:
        rival = softness * (rival_outputs(z, labels) / softness).logsumexp(dim=1)
    else:
        rival = rival_outputs(z, labels).amax(dim=1)
    return rival - z.gather(1, labels[:, None]).squeeze(1)
