"""How many distinct images are taken for one picture, and how many copies are found.

Copies are found in two ways: by their pixels, where both images are at hand, and by the sketches
in a checkpoint. The tolerances were chosen on Fashion-MNIST, CIFAR-100, scikit-learn's digits and
photographs, and MNIST's first 10,000 training images, which are therefore left out here.
"""

import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from gccs_bench.data import ImageRecord, ImagesInMemory, Split, first_twins, load_dataset

from .records import Record, Records, print_table, study_parser

_CHOSEN_ON = {"mnist": 10_000, "cifar10": 0}

Change = Callable[[Image.Image], Image.Image]


def saved(kind: str, quality: int, image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, kind, quality=quality)
    return Image.open(file).convert(image.mode)


def resized(factor: float, how: Image.Resampling, image: Image.Image) -> Image.Image:
    return image.resize((round(factor * image.width), round(factor * image.height)), how)


CHANGES: dict[str, Change] = {
    "JPEG 95": partial(saved, "JPEG", 95),
    "JPEG 75": partial(saved, "JPEG", 75),
    "JPEG 50": partial(saved, "JPEG", 50),
    "WebP 80": partial(saved, "WEBP", 80),
    "×2, bilinear": partial(resized, 2, Image.Resampling.BILINEAR),
    "×0.75, bicubic": partial(resized, 0.75, Image.Resampling.BICUBIC),
    "×0.5, Lanczos": partial(resized, 0.5, Image.Resampling.LANCZOS),
    "×0.75, nearest": partial(resized, 0.75, Image.Resampling.NEAREST),
    "×0.75, JPEG 75": lambda image: saved(
        "JPEG", 75, resized(0.75, Image.Resampling.BICUBIC, image)
    ),
}


def as_a_users(pixels: torch.Tensor) -> Split:
    """Built-in data is compared only exactly."""
    return Split.whole(ImagesInMemory(pixels), torch.zeros(len(pixels)))


def read(name: str, source: str, data_dir: Path) -> tuple[Split, Split]:
    """All of the training and test images: loading an .npz file would leave twins out."""
    if source.endswith(".npz"):
        with np.load(source) as file:
            parts = [
                torch.from_numpy(file[key]).permute(0, 3, 1, 2) for key in ("x_train", "x_test")
            ]
    else:
        data = load_dataset(source, data_dir)
        parts = [split.images.read(split.positions) for split in (data.train, data.test)]
    return as_a_users(parts[0][_CHOSEN_ON[name] :]), as_a_users(parts[1])


def count_merged(train: Split, test: Split) -> Record:
    began = time.process_time()
    twins = first_twins(train, test)
    seconds = time.process_time() - began
    merged = (twins != torch.arange(len(twins))).nonzero()[:, 0]
    record = ImageRecord.of(train)
    return {
        "images": len(twins),
        "merged": len(merged),
        "seconds": round(seconds, 1),
        "test_images": len(test),
        "taken_for_training_by_pixels": int(test.has_twin_in(train).sum()),
        "taken_for_training_by_sketches": int(record.recognises(test).sum()),
        "checkpoint_bytes_per_image": round(len(record.stored()["sketches"]) / len(train)),
        # Rows of the training images, and then of the test images.
        "pairs": torch.stack([twins[merged], merged], dim=1).tolist(),
    }


def count_found(train: Split, count: int, change: Change) -> Record:
    """The checkpoint has the sketches of all the training images."""
    originals = train.sample(count)
    pictures = (
        Image.fromarray(one.permute(1, 2, 0).squeeze(2).numpy())
        for one in originals.images.read(originals.positions)
    )
    changed = np.stack([np.atleast_3d(np.asarray(change(picture))) for picture in pictures])
    copies = as_a_users(torch.from_numpy(changed).permute(0, 3, 1, 2))
    of_originals, of_copies = first_twins(originals, copies).split(count)
    return {
        "copies": count,
        "found_by_pixels": int((of_originals == of_copies).sum()),
        "found_by_sketches": int(ImageRecord.of(train).recognises(copies).sum()),
    }


def summarise(records: Records) -> None:
    hidden = ("pairs", "change", "machine")
    print_table(
        {key: value for key, value in record.items() if key not in hidden}
        for record in records.read(change=None)
    )
    print_table(
        {"copy": change}
        | {
            f"{record['dataset']}, by {way} (%)": 100 * record[f"found_by_{way}"] / record["copies"]
            for record in records.read(change=change)
            for way in ("pixels", "sketches")
        }
        for change in CHANGES
    )


def main() -> None:
    parser = study_parser(__doc__, "near-duplicates")
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--copies", type=int, default=1000, help="of each kind")
    options = parser.parse_args()
    for name, source in (("mnist", "mnist"), ("cifar10", options.cifar10)):
        if len(options.records.read(dataset=name)) > len(CHANGES):
            continue
        train, test = read(name, source, options.data_dir)
        options.records.once({"dataset": name, "change": None}, count_merged, train, test)
        for title, change in CHANGES.items():
            key = {"dataset": name, "change": title}
            options.records.once(key, count_found, train, options.copies, change)
    summarise(options.records)


if __name__ == "__main__":
    main()
