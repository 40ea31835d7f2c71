"""The built-in data sets."""

import socket
from pathlib import Path

import numpy as np
import torch

from ._dataset import Dataset, ImagesInMemory, Split

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *_TORCHVISION)

_DIGITS_TEST_SHARE = 0.25
_DOWNLOAD_TIMEOUT_SECONDS = 30


def built_in(name: str, data_dir: Path) -> Dataset:
    return _digits() if name == "digits" else _through_torchvision(name, data_dir.expanduser())


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images / 16).float()[:, None]
    everything = Split.whole(
        ImagesInMemory(pixels), torch.from_numpy(digits.target), is_built_in=True
    )
    return Dataset("digits", *everything.hold_out(_DIGITS_TEST_SHARE), tuple("0123456789"))


def _through_torchvision(name: str, data_dir: Path) -> Dataset:
    from torchvision import datasets

    kind = getattr(datasets, _TORCHVISION[name])
    splits = []
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)  # torchvision would wait for ever.
    try:
        for part in ("train", "test"):
            which = {"split": part} if name == "svhn" else {"train": part == "train"}
            source = kind(str(data_dir), download=True, **which)
            pixels = torch.as_tensor(np.asarray(source.data))
            if pixels.ndim == 3:
                pixels = pixels[:, None]
            elif name != "svhn":
                pixels = pixels.permute(0, 3, 1, 2)
            labels = torch.as_tensor(source.labels if name == "svhn" else source.targets)
            splits.append(Split.whole(ImagesInMemory(pixels), labels, is_built_in=True))
    except (OSError, RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"Cannot read {name} from {data_dir} or download it ({cause}). Point --data-dir at a "
            "copy in torchvision's layout, or use --dataset digits, which needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return Dataset(name, splits[0], splits[1], tuple(getattr(source, "classes", "0123456789")))
