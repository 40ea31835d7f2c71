"""From a name or a path to a data set."""

import socket
from pathlib import Path

import numpy as np
import torch

from gccs_plugin.arguments.checks import suggest

from ..experiment import FileFormat
from ._array_files import holds_arrays
from ._arrays import read_arrays
from ._dataset import Dataset, ImagesInMemory, Split
from ._folder import read_folder
from ._tables import SUFFIXES

_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "svhn": "SVHN",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
BUILT_IN = ("digits", *_TORCHVISION)

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_DIGITS_TEST_SHARE = 0.25
_DOWNLOAD_TIMEOUT_SECONDS = 30


def load_dataset(
    source: str,
    data_dir: Path = Path("data"),
    image_size: tuple[int, int] | None = None,
    choices: FileFormat | None = None,
) -> Dataset:
    path, choices = Path(source).expanduser(), choices or FileFormat()
    if source not in BUILT_IN and names_image_files(path):
        return read_folder(path, image_size, choices)
    dataset = _in_memory(source, path, data_dir, choices)
    if image_size not in (None, dataset.shape[1:]):
        raise ValueError(
            f"{source} has {dataset.shape[1]}×{dataset.shape[2]} images. Only image folders are "
            f"resized, so it cannot be read at {image_size}."
        )
    return dataset


def names_image_files(path: Path) -> bool:
    if path.is_dir():
        return not holds_arrays(path)
    if path.suffix.lower() in _WORKBOOKS and path.exists():
        raise ValueError(f"{path} is a workbook. Save its sheet of labels as CSV.")
    return path.suffix.lower() in SUFFIXES and path.exists()


def _in_memory(source: str, path: Path, data_dir: Path, choices: FileFormat) -> Dataset:
    if source == "digits":
        return _digits()
    if source in _TORCHVISION:
        return _through_torchvision(source, data_dir.expanduser())
    if path.is_file() or path.is_dir():
        return read_arrays(path, choices)
    raise ValueError(
        f"The data set {source!r} is not a file, a folder or a built-in name. "
        f"{suggest(source, BUILT_IN)}"
    )


def _digits() -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = torch.from_numpy(digits.images / 16).float()[:, None]
    everything = Split.whole(ImagesInMemory(pixels), torch.from_numpy(digits.target))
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
            splits.append(Split.whole(ImagesInMemory(pixels), labels))
    except (OSError, RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"Cannot read {name} from {data_dir} or download it ({cause}). Point --data-dir at a "
            "copy in torchvision's layout, or use --dataset digits, which needs no network."
        ) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return Dataset(name, splits[0], splits[1], tuple(getattr(source, "classes", "0123456789")))
