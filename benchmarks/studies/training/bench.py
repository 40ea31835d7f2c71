"""What the parts share: small data sets cut from public ones, and a way to run many jobs."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.data.loading import load_dataset
from gccs_bench.devices import chosen_device, device_name
from gccs_bench.options.commands import TrainCommand
from gccs_bench.options.parsing import read_options
from gccs_bench.training.trainer import Trainer, build_trainer

from ..records import Record, Records

SIDE, HELD_OUT = 64, 1000
_MOST_TRAINING_IMAGES = 2000  # The validation images come after these.


class Photographs(NamedTuple):
    data: Path
    validation: Path
    further: Path  # Test images that no command is given.


@dataclass(frozen=True)
class Bench:
    records: Records
    only: Sequence[str] | None
    seeds: int
    jobs: int
    cifar10: str
    cifar100: str
    data_dir: Path
    work: Path

    def wants(self, case: str) -> bool:
        return self.only is None or case in self.only

    def photographs(self, dataset: str, count: int, first_class: int = 0) -> Photographs:
        """The first images of five classes, enlarged."""
        name = f"{dataset}-from-{first_class}" if first_class else dataset
        parts = count, "validation", "further"
        paths = Photographs(*(self.work / f"{name}-{part}.npz" for part in parts))
        if not all(path.exists() for path in paths):
            data = load_dataset(self.cifar10 if dataset == "cifar10" else dataset, self.data_dir)
            train, test = (_five_classes(one, first_class) for one in (data.train, data.test))
            self.work.mkdir(parents=True, exist_ok=True)
            write_arrays(paths.validation, SIDE, test=train[_MOST_TRAINING_IMAGES:][:HELD_OUT])
            write_arrays(paths.further, SIDE, test=test[HELD_OUT : 3 * HELD_OUT])
            write_arrays(paths.data, SIDE, train=train[:count], test=test[:HELD_OUT])
        return paths

    def run(self, measure: Callable[["Bench", Record], Record], keys: Iterable[Record]) -> None:
        jobs = [(key, _with_device, measure, self, key) for key in keys]
        if self.jobs == 1:
            for job in jobs:
                self.records.once(*job)
            return
        with ProcessPoolExecutor(self.jobs, get_context("spawn")) as pool:
            for future in [pool.submit(self.records.once, *job) for job in jobs]:
                future.result()


def _five_classes(images: Split, first: int) -> Split:
    x, y = images[(images.labels >= first) & (images.labels < first + 5)].tensors()
    return Split.whole(ImagesInMemory(x), y - first)


def _with_device(measure: Callable[[Bench, Record], Record], bench: Bench, key: Record) -> Record:
    return measure(bench, key) | {"device": device_name(chosen_device(None)), "jobs": bench.jobs}


def trainer_for(**flags: Any) -> Trainer:
    """As `gccs train` builds it from these flags."""
    return build_trainer(read_options(TrainCommand, flags | {"out": "unused"}))


def write_arrays(path: Path, side: int | None, **splits: Split) -> None:
    arrays: dict[str, Any] = {}
    for name, split in splits.items():
        x, y = split.tensors()
        pixels = (255 * x).round().to(torch.uint8).permute(0, 2, 3, 1).numpy()
        if side:
            pictures = (Image.fromarray(one.squeeze()).convert("RGB") for one in pixels)
            pixels = np.stack([np.asarray(one.resize((side, side))) for one in pictures])
        arrays |= {f"x_{name}": pixels, f"y_{name}": y.numpy()}
    np.savez(path, **arrays)
