"""A new loss and an input transformation, tuned and compared with cross-entropy on digits.

`own_defense.toml` makes them rows. Run this file, or from its folder:
    gccs table --config own_defense.toml
"""

from pathlib import Path

import torch
from torch.nn import functional as F

import gccs_bench


def logit_pairing(model, x, y, eps, lam=0.1, power=2):
    """Pull each image's logits towards those of a copy that one gradient step has moved by eps.

    The table passes its `eps`, tunes `lam`, and reads `power` from the config file.
    """
    x = x.detach().requires_grad_()
    z = model(x)
    fit = F.cross_entropy(z, y)
    (gradient,) = torch.autograd.grad(fit, x, retain_graph=True)
    moved = (x + eps * gradient.sign()).clamp(0, 1).detach()
    return fit + lam * (z - model(moved)).abs().pow(power).mean()


def cross_entropy(model, x, y):
    """A row is named after its loss, so this gives the transform a row beside the baseline's."""
    return F.cross_entropy(model(x), y)


def quantise(x):
    """Pull pixels in [0, 1] towards the four levels of two bits.

    It is smooth, so the attacks get true gradients. `round` works too, but the audit then has to
    search around it, which takes ten times as long.
    """
    angle = 2 * torch.pi * 3
    return x - torch.sin(angle * x) / angle


if __name__ == "__main__":
    print(gccs_bench.table(config=Path(__file__).with_suffix(".toml")))
