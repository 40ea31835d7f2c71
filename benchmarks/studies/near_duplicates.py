"""How many distinct images are taken for one picture, and how many copies are found.

Copies are found in two ways: by their pixels, where both images are at hand, and by a model's
sketch file. Lossless images of one size are compared exactly, so here all count as lossy, which
is the harder case. The tolerances were chosen on Fashion-MNIST, CIFAR-100, scikit-learn's digits
and photographs, and MNIST's first 10,000 training images, which are therefore left out here.
"""

import io
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from gccs_bench.data.dataset import DataSplits, Facts, ImagesInMemory, Split, first_duplicates
from gccs_bench.data.image_record import ImageRecord, write_sketches
from gccs_bench.data.loading import load_dataset

from .records import Record, Records, print_table, study_parser

_CHOSEN_ON = {"mnist": 10_000, "cifar10": 0}
_CLASSES = tuple("0123456789")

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


class LossyImages(ImagesInMemory):
    """Images that are compared as JPEG files would be."""

    def facts(self, positions: torch.Tensor) -> list[Facts]:
        return [one._replace(lossless_size=None) for one in super().facts(positions)]


def read(name: str, source: str, data_dir: Path) -> tuple[Split, Split]:
    """Return all the training and test images. Loading an .npz file would leave duplicates out."""
    if source.endswith(".npz"):
        with np.load(source) as file:
            parts = [
                (
                    torch.from_numpy(file[f"x_{key}"]).permute(0, 3, 1, 2),
                    torch.from_numpy(file[f"y_{key}"]),
                )
                for key in ("train", "test")
            ]
    else:
        data = load_dataset(source, data_dir)
        parts = [(one.images.read(one.positions), one.labels) for one in (data.train, data.test)]
    train, test = (Split.whole(LossyImages(x), y) for x, y in parts)
    return train[_CHOSEN_ON[name] :], test


def recorded(train: Split, model_file: Path) -> ImageRecord:
    """Return the record of a model that was trained on these images, with its sketch file."""
    write_sketches(model_file, DataSplits("", train, train[:0], _CLASSES), train)
    return ImageRecord(ImageRecord.of(train).digests, model_files=frozenset([model_file]))


def count_seen(record: ImageRecord, images: Split) -> int:
    return int(record.has_seen(images, DataSplits("", images[:0], images, _CLASSES)).sum())


def count_merged(train: Split, test: Split, model_file: Path) -> Record:
    began = time.process_time()
    firsts = first_duplicates(train, test)
    seconds = time.process_time() - began
    merged = (firsts != torch.arange(len(firsts))).nonzero()[:, 0]
    taken = count_seen(recorded(train, model_file), test)
    return {
        "images": len(firsts),
        "merged": len(merged),
        "seconds": round(seconds, 1),
        "test_images": len(test),
        "taken_for_training_by_pixels": int((firsts[len(train) :] < len(train)).sum()),
        "taken_for_training_by_sketches": taken,
        "sketch_bytes_per_image": round(Path(f"{model_file}.sketches").stat().st_size / len(train)),
        # Rows of the training images, and then of the test images.
        "pairs": torch.stack([firsts[merged], merged], dim=1).tolist(),
    }


def count_found(train: Split, record: ImageRecord, count: int, change: Change) -> Record:
    """Count the changed copies that are matched. The record has all the training images."""
    originals = train.sample(count)
    pictures = (
        Image.fromarray(one.permute(1, 2, 0).squeeze(2).numpy())
        for one in originals.images.read(originals.positions)
    )
    changed = np.stack([np.atleast_3d(np.asarray(change(picture))) for picture in pictures])
    pixels = torch.from_numpy(changed).permute(0, 3, 1, 2)
    copies = Split.whole(LossyImages(pixels), originals.labels)
    of_originals, of_copies = first_duplicates(originals, copies).split(count)
    return {
        "copies": count,
        "found_by_pixels": int((of_originals == of_copies).sum()),
        "found_by_sketches": count_seen(record, copies),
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
        with TemporaryDirectory() as folder:
            model_file = Path(folder, "model")
            key: Record = {"dataset": name, "change": None}
            options.records.once(key, count_merged, train, test, model_file)
            record = recorded(train, model_file)
            for title, change in CHANGES.items():
                key = {"dataset": name, "change": title}
                options.records.once(key, count_found, train, record, options.copies, change)
    summarise(options.records)


if __name__ == "__main__":
    main()
