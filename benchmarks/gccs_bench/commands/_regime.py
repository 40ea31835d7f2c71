"""The flags that say which images train a model, and which choose among models."""

import argparse
from pathlib import Path

from ..data import Dataset, Regime, with_held_out, with_validation_set
from ._numbers import count, number


def add_regime_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training and validation images").add_argument
    add("--train-images", type=count, help="train on a sample of this size")
    add("--imbalance", type=number, default=1, help="make a long tail: 50 for 50:1")
    add("--wrong-labels", type=number, default=0, help="the share of training labels to make wrong")
    add("--resample", action="store_true", help="each seed draws these three afresh")
    add(
        "--validation-set",
        type=Path,
        help="a folder or .npz (default: a tenth of the training images)",
    )
    add("--hold-out", type=count, help="validate on this many, set aside before any sampling")
    add("--balanced", action="store_true", help="pick settings and epochs by balanced accuracy")


def regime(options: argparse.Namespace) -> Regime:
    drawn = Regime(options.imbalance, options.wrong_labels, options.resample)
    if drawn == Regime(resample=True) and options.train_images is None:
        raise ValueError("--resample needs --train-images, --imbalance or --wrong-labels.")
    return drawn


def with_validation(data: Dataset, options: argparse.Namespace) -> Dataset:
    if options.validation_set and options.hold_out:
        raise ValueError("Pass either --validation-set or --hold-out.")
    if options.validation_set:
        return with_validation_set(data, options.validation_set)
    return with_held_out(data, options.hold_out) if options.hold_out else data
