"""The two data sets on which adversarial training is studied."""

import argparse
from pathlib import Path

from gccs_bench.data import Dataset, load_dataset

EPS = {"fashion-mnist": 0.1, "cifar10": 8 / 255}
TITLES = {"fashion-mnist": "Fashion-MNIST, L∞ 0.1", "cifar10": "CIFAR-10, L∞ 8/255"}


def add_data_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--datasets", nargs="+", choices=EPS, default=list(EPS))


def source(name: str, options: argparse.Namespace) -> str:
    return options.cifar10 if name == "cifar10" else name


def load(name: str, options: argparse.Namespace) -> Dataset:
    return load_dataset(source(name, options), options.data_dir)
