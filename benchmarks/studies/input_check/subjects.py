"""Models that are trained as a user would, each with preprocessing that is known."""

import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms

from gccs_bench.data import Dataset, Split
from gccs_plugin.preprocessing.normalize import IMAGENET, Numbers
from gccs_plugin.preprocessing.steps import ResizeMode

SIDE = 32
DATA_SETS = ("cifar10", "fashion-mnist", "mnist")
NORMALISATIONS = ("none", "halves", "imagenet", "own")
_MODES: tuple[ResizeMode, ...] = ("crop", "squash")
_TRAINING_IMAGES = 8000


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


NETWORKS = {one.__name__: one for one in (perceptron, plain_cnn, batch_norm_cnn)}


def statistics(name: str, data: Dataset) -> tuple[Numbers, Numbers]:
    mean, std = map(tuple, data.statistics)
    known = {"none": ((0.0,), (1.0,)), "halves": ((0.5,), (0.5,)), "imagenet": IMAGENET}
    return known.get(name, (mean, std))


@dataclass(frozen=True)
class Subject:
    dataset: str
    network: str
    epochs: int
    normalisation: str
    resize: ResizeMode
    width: int  # Of its photographs, which are 36 pixels high.
    seed: int

    def photographs(self, images: Split) -> list[Image.Image]:
        pictures = map(transforms.ToPILImage(), images.tensors()[0])
        return [one.convert("RGB").resize((self.width, 36)) for one in pictures]

    def inputs(self, photographs: list[Image.Image], data: Dataset) -> Tensor:
        """By torchvision's transforms, so they owe nothing to the code that is measured."""
        scaling = transforms.Resize(SIDE if self.resize == "crop" else (SIDE, SIDE))
        steps = transforms.Compose([scaling, transforms.CenterCrop(SIDE), transforms.ToTensor()])
        normalize = transforms.Normalize(*statistics(self.normalisation, data))
        return normalize(torch.stack(list(map(steps, photographs))))

    def trained(self, data: Dataset, path: Path) -> nn.Module:
        torch.manual_seed(self.seed)
        model = NETWORKS[self.network]()
        if not path.exists():
            images = data.train.sample(_TRAINING_IMAGES, self.seed)
            x, y = self.inputs(self.photographs(images), data), images.labels
            optimizer = torch.optim.Adam(model.parameters(), 0.002)
            for _ in range(self.epochs):
                for rows in torch.randperm(len(y)).split(64):
                    optimizer.zero_grad()
                    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                    optimizer.step()
            torch.save(model.state_dict(), path)
        model.load_state_dict(torch.load(path, weights_only=True))
        return model.eval()


def subjects(seed: int) -> list[Subject]:
    """Each network on each data set, trained briefly and for longer. The rest is drawn."""
    draw = random.Random(seed).choice
    return [
        Subject(*fixed, draw(NORMALISATIONS), draw(_MODES), draw((48, 64)), seed)
        for fixed in product(DATA_SETS, NETWORKS, (2, 8))
    ]
