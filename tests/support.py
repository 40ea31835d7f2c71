import csv
import json
import random
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torchvision.transforms.functional import to_pil_image

from gccs_bench.auditing import cascade
from gccs_bench.auditing.attacks.schedule import EFFORTS

ROOT = Path(__file__).parent.parent


class Then(nn.Module):
    """A model with a function applied before it, after it, or both."""

    def __init__(self, model, after=None, before=None):
        super().__init__()
        self.model, self.after, self.before = model, after, before

    def forward(self, x):
        z = self.model(self.before(x) if self.before else x)
        return self.after(z) if self.after else z


def tiny_network(classes=10, channels=1):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(4 * 8 * 8, classes),
    )


def flattens_with_view(num_classes):
    features = Then(nn.Conv2d(1, 4, 3), after=lambda x: x.view(len(x), -1))
    return nn.Sequential(features, nn.Linear(4 * 6 * 6, num_classes))


def accuracy(model, x, y):
    with torch.no_grad():
        return (model(x).argmax(dim=1) == y).double().mean().item()


@contextmanager
def counting(model):
    """The images in each forward pass and each backward pass."""
    passes = []

    def count(_model, _images, z):
        passes.append(len(z))
        if z.requires_grad:
            z.register_hook(lambda gradient: passes.append(len(gradient)))

    with model.register_forward_hook(count):
        yield passes


def everything_about(model):
    """All that an attack must leave alone, in a form that == compares."""
    return {
        "state": {name: value.numpy().tobytes() for name, value in model.state_dict().items()},
        "modes": [part.training for part in model.modules()],
        "trainable": [weight.requires_grad for weight in model.parameters()],
        "grads": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "torch": torch.get_rng_state().tolist(),
        "numpy": repr(np.random.get_state()),
        "python": random.getstate(),
    }


def shorten_search(patch):
    """For tests that are not about the audit's strength. Every stage runs, but briefly."""
    patch.setattr(cascade, "_MOST_QUERIES", 100)
    shorter = replace(EFFORTS["standard"], long_steps=(12,), idle_rounds=1)
    patch.setitem(EFFORTS, "standard", shorter)


def results_in(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def csv_in(folder):
    return list(csv.DictReader((Path(folder) / "table.csv").read_text().splitlines()))


def bits(outcomes):
    """A stored outcome, decoded without the package's help."""
    return np.array([int(bit) for d in outcomes["bits"] for bit in f"{int(d, 16):04b}"])[
        : outcomes["images"]
    ]


def save_images(root, x, y, names=None, start=0):
    """As PNG files in class folders."""
    for number, (image, label) in enumerate(zip(x, y.tolist(), strict=True), start):
        folder = Path(root) / str(names[label] if names else label)
        folder.mkdir(parents=True, exist_ok=True)
        to_pil_image((image * 255).round().byte()).save(folder / f"{number:04}.png")


def kinds(warnings):
    return {warning.partition(":")[0] for warning in warnings}


class Recurrent(nn.Module):
    """It reads a digit row by row, and keeps cuDNN's rules wherever cuDNN is enabled."""

    def __init__(self):
        super().__init__()
        self.norm, self.rnn = nn.BatchNorm2d(1), nn.RNN(8, 16, batch_first=True)
        self.head = nn.Linear(16, 10)

    def forward(self, x):
        states = self.rnn(self.norm(x)[:, 0])[0]
        if torch.backends.cudnn.enabled and states.requires_grad:
            states.register_hook(self._as_cudnn if self.training else self._refuse)
        return self.head(states.mean(dim=1))

    def _as_cudnn(self, _gradient):
        if torch.is_grad_enabled():
            raise RuntimeError("the derivative for '_cudnn_rnn_backward' is not implemented")

    def _refuse(self, _gradient):
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
