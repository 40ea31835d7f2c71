"""Models that are trained as a user would, each with preprocessing that is known."""

import random
from dataclasses import dataclass
from itertools import product

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from gccs_bench.data.dataset import DataSplits, Split
from gccs_plugin import robust_loss
from gccs_plugin._support.preprocessing import IMAGENET, Numbers, ResizeMode

SIDE = 32
DATA_SETS = ("cifar10", "fashion-mnist", "mnist")
NORMALISATIONS = ("none", "halves", "imagenet", "own")
_MODES: tuple[ResizeMode, ...] = ("crop", "squash")
_TRAINING_IMAGES, _BATCH = 4000, 64
# These are the steps of Adam. A weak model has hardly begun to learn.
STEPS = {"ordinary": 400, "robust": 400, "weak": 10}
_EPS = {"cifar10": 8 / 255, "fashion-mnist": 0.1, "mnist": 0.2}


def perceptron(num_classes: int = 10) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(3 * SIDE**2, 128), nn.ReLU(), nn.Linear(128, num_classes)
    )


def _convolutional(normaliser: type[nn.Module], num_classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, 2, 1), normaliser(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(SIDE**2, num_classes))


def plain_cnn(num_classes: int = 10) -> nn.Module:
    return _convolutional(nn.Identity, num_classes)


def batch_norm_cnn(num_classes: int = 10) -> nn.Module:
    return _convolutional(nn.BatchNorm2d, num_classes)


NETWORKS = {build.__name__: build for build in (perceptron, plain_cnn, batch_norm_cnn)}


def statistics(name: str, data: DataSplits) -> tuple[Numbers, Numbers]:
    mean, std = map(tuple, data.statistics)
    known = {"none": ((0.0,), (1.0,)), "halves": ((0.5,), (0.5,)), "imagenet": IMAGENET}
    return known.get(name, (mean, std))


@dataclass(frozen=True)
class Subject:
    dataset: str
    network: str
    training: str
    normalisation: str
    resize: ResizeMode
    width: int  # Its photographs are this wide, and 36 pixels high.
    seed: int

    def photographs(self, images: Split) -> list[Image.Image]:
        pictures = map(transforms.ToPILImage(), images.tensors()[0])
        return [picture.convert("RGB").resize((self.width, 36)) for picture in pictures]

    def pixels(self, photographs: list[Image.Image]) -> Tensor:
        """Resize with torchvision's transforms, which owe nothing to the code that is measured."""
        scaling = transforms.Resize(SIDE if self.resize == "crop" else (SIDE, SIDE))
        steps = transforms.Compose([scaling, transforms.CenterCrop(SIDE), transforms.ToTensor()])
        return torch.stack(list(map(steps, photographs)))

    def normalize(self, data: DataSplits) -> nn.Module:
        return transforms.Normalize(*statistics(self.normalisation, data))

    def trained(self, data: DataSplits) -> nn.Module:
        """Return the network without its normalisation. A robust one trains with two-step PGD."""
        torch.manual_seed(self.seed)
        network, criterion = NETWORKS[self.network](), nn.CrossEntropyLoss()
        model, steps = nn.Sequential(self.normalize(data), network), STEPS[self.training]
        images = data.train.sample(min(_TRAINING_IMAGES, steps * _BATCH), self.seed)
        x, y = self.pixels(self.photographs(images)), images.labels
        optimizer = torch.optim.Adam(model.parameters(), 0.002)
        for step, rows in enumerate(torch.randint(len(y), (steps, _BATCH))):
            if self.training == "robust":
                eps = _EPS[self.dataset] * min(1, 4 * (step + 1) / steps)
                loss = robust_loss(model, criterion, x[rows], y[rows], eps=eps, steps=2)
            else:
                loss = criterion(model(x[rows]), y[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return network.eval()


def subjects(seed: int) -> list[Subject]:
    """Return each network on each data set under each training. Their input is drawn at random."""
    draw = random.Random(seed).choice
    return [
        Subject(*fixed, draw(NORMALISATIONS), draw(_MODES), draw((48, 64)), seed)
        for fixed in product(DATA_SETS, NETWORKS, STEPS)
    ]
