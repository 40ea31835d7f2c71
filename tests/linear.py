"""A nearest-mean classifier of digits, whose worst case in L∞ has a closed form."""

import torch
from sklearn.datasets import load_digits
from torch import nn

EPS = 0.1
MEAN, STD = 0.3, 0.4
_DIGITS = load_digits()
# Whole bytes, so that image files hold them exactly.
_IMAGES = (torch.tensor(_DIGITS.images, dtype=torch.float32)[:, None] * 255 / 16).round() / 255
_LABELS = torch.tensor(_DIGITS.target)
X, Y = _IMAGES[:50], _LABELS[:50]


def build(num_classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes)).eval()


def trained(classes=10):
    """With 2 classes, it tells odd digits from even ones."""
    means = torch.stack([_IMAGES[_LABELS % classes == c].mean(0).flatten() for c in range(classes)])
    model = build(classes)
    model[1].weight.data, model[1].bias.data = means, -means.square().sum(dim=1) / 2
    return model


def for_normalised_input():
    """The same classifier, for (x − MEAN) / STD."""
    model = trained()
    model[1].bias.data += MEAN * model[1].weight.data.sum(dim=1)
    model[1].weight.data *= STD
    return model


def survivors(x=X, y=Y, classes=10, eps=EPS, rivals=slice(None)):
    weight, bias = (part.data for part in trained(classes).parameters())
    gaps = weight[y][:, None] - weight
    worst = (x.flatten(1)[:, None] - eps * gaps.sign()).clamp(0, 1)
    return ((worst * gaps).sum(dim=2) + bias[y][:, None] - bias >= 0)[:, rivals].all(dim=1)
