"""The smallest perturbations of a linear model, from SciPy's solvers and closed forms."""

import numpy as np
import torch
from scipy.optimize import brentq, linprog
from torch import nn


def random_linear(classes, count=40):
    """A model, images with values at both ends of the range, and its predictions."""
    layer = nn.Linear(48, classes)
    layer.weight.data *= torch.linspace(0.5, 2, classes)[:, None]
    layer.bias.data = -layer.weight.data.sum(dim=1) / 2
    model, x = nn.Sequential(nn.Flatten(), layer), (1.6 * torch.rand(count, 3, 4, 4) - 0.3)
    return model, x.clamp_(0, 1), model(x).argmax(dim=1)


def _arrays(model, x):
    weights = model[1].weight.detach().double().numpy()
    return weights, x.flatten(1).double().numpy(), model(x).detach().double().numpy()


def _to_boundary(direction, gap, image, norm):
    room, worth = np.where(direction > 0, 1 - image, image), np.abs(direction)
    if worth @ room <= gap:
        return np.inf
    if norm == "l0":
        return 1 + np.searchsorted(np.sort(worth * room)[::-1].cumsum(), gap)
    if norm == "l1":
        return linprog(np.ones_like(room), [-worth], [-gap], bounds=np.c_[0 * room, room]).fun
    shape = worth if norm == "l2" else np.ones_like(worth)
    scale = brentq(lambda t: worth @ np.minimum(t * shape, room) - gap, 0, 1e9)
    return np.linalg.norm(np.minimum(scale * shape, room)) if norm == "l2" else scale


def to_any_class(model, x, norm):
    weights, images, outputs = _arrays(model, x)
    return torch.tensor(
        [
            min(
                _to_boundary(weights[other] - weights[z.argmax()], z.max() - z[other], image, norm)
                for other in range(len(z))
                if other != z.argmax()
            )
            for image, z in zip(images, outputs, strict=True)
        ],
        dtype=torch.float32,
    )


def to_targets(model, x, targets, norm="linf"):
    """The linear program, in a rise and a fall for each value and the radius."""
    weights, images, outputs = _arrays(model, x)
    found, size = [], images.shape[1]
    within = np.tile(np.eye(size), 2) if norm == "linf" else np.ones((1, 2 * size))
    for image, z, target in zip(images, outputs, targets.tolist(), strict=True):
        rivals = weights - weights[target]
        left = np.r_[np.c_[rivals, -rivals, 0 * z], np.c_[within, -np.ones(len(within))]]
        right = np.r_[z[target] - z, np.zeros(len(within))]
        bounds = np.c_[np.zeros(2 * size + 1), np.r_[1 - image, image, size]]
        solved = linprog(np.r_[np.zeros(2 * size), 1], left, right, bounds=bounds)
        found.append(solved.fun if solved.success else np.inf)
    return torch.tensor(found)
