"""How time and memory grow when an image folder holds ten times the images.

Each size is read and trained on for one epoch, in a process of its own. Run it on an idle machine.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import _records
from gccs_bench._data import load_dataset
from gccs_bench._defenses import Defense
from gccs_bench._trainer import Setup, Trainer
from gccs_bench._training import Schedule

_CLASSES, _SIDE = 10, 64


def write_folder(root: Path, images: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(images):
        folder = root / str(index % _CLASSES)
        folder.mkdir(exist_ok=True)
        pixels = generator.integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def measure(root: Path) -> _records.Record:
    began = time.perf_counter()
    setup = Setup("small", Schedule(epochs=1), eps=8 / 255)
    Trainer(load_dataset(str(root), root), setup, torch.device("cpu")).fit(Defense.parse("gccs"), 0)
    return {
        "seconds": round(time.perf_counter() - began, 2),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,  # On Linux.
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=3000, help="in the smaller folder")
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "folder-scaling.jsonl")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for images in (options.images, 10 * options.images):
            with tempfile.TemporaryDirectory() as folder:
                write_folder(Path(folder), images)
                measured = fresh.submit(measure, Path(folder)).result()
            _records.append(options.out, {"images": images, "side": _SIDE, **measured})


if __name__ == "__main__":
    main()
