"""How time and memory grow when an image folder holds ten times the images.

Each size is read and trained on for one epoch, in a process of its own. Run it on an idle machine.
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gccs_bench.data import load_dataset
from gccs_bench.defenses import Defense
from gccs_bench.experiment import Training
from gccs_bench.training import Trainer

from .records import Record, print_table, study_parser

_CLASSES, _SIDE = 10, 64


def write_folder(root: Path, images: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(images):
        folder = root / str(index % _CLASSES)
        folder.mkdir(exist_ok=True)
        pixels = generator.integers(256, size=(_SIDE, _SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.jpg")


def measure(root: Path) -> Record:
    began = time.perf_counter()
    setup = Training(epochs=1)
    Trainer(load_dataset(str(root), root), setup, torch.device("cpu")).fit(Defense.parse("gccs"), 0)
    return {
        "seconds": round(time.perf_counter() - began, 2),
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,  # On Linux.
    }


def measure_afresh(images: int) -> Record:
    with (
        ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh,
        tempfile.TemporaryDirectory() as folder,
    ):
        write_folder(Path(folder), images)
        return fresh.submit(measure, Path(folder)).result()


def main() -> None:
    parser = study_parser(__doc__, "folder-scaling")
    parser.add_argument("--images", type=int, default=3000, help="in the smaller folder")
    options = parser.parse_args()
    for images in (options.images, 10 * options.images):
        options.records.once({"images": images, "side": _SIDE}, measure_afresh, images)
    print_table(options.records.read())


if __name__ == "__main__":
    main()
