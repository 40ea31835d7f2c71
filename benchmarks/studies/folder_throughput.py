"""Images per second on a folder of 224-pixel JPEGs, beside an earlier release in --against.

Both run `gccs train`, in turn. Start-up is left out by subtracting a run of two epochs. Run it on
an idle machine.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from .records import Record, print_table, study_parser

_HERE = Path(__file__).parent.parent.parent
_SIDE, _CLASSES, _TEST_IMAGES = 224, 4, 8
# The time of this network is next to nothing, as any network's is for the CPU beside a GPU.
_LIGHT = """from torch import nn
def build():
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(6272, 4))
"""
# Flags, and the epochs that are timed. 4,000 images of 224 pixels are too many to stay in memory.
_CASES = {
    ("one convolution", 2000): (["--model=light:build"], 5),
    ("small", 2000): (["--batch-size=32"], 1),
    ("one convolution", 4000): (["--model=light:build"], 3),
}


def write_folder(root: Path, images: int) -> None:
    """Crops of real photographs, since noise is far slower to decode."""
    photos, generator = load_sample_images().images, np.random.default_rng(0)
    for index in range(images + _TEST_IMAGES):
        folder = root / ("train" if index < images else "test") / str(index % _CLASSES)
        folder.mkdir(parents=True, exist_ok=True)
        photo = photos[index % len(photos)]
        top, left = (generator.integers(side - _SIDE) for side in photo.shape[:2])
        crop = Image.fromarray(photo[top : top + _SIDE, left : left + _SIDE])
        crop.save(folder / f"{index}.jpg", quality=90)


def seconds(checkout: Path, folder: Path, flags: list[str]) -> float:
    sources = os.pathsep.join(str(checkout / part) for part in (".", "adapters", "benchmarks"))
    command = [sys.executable, "-m", "gccs_bench", "train", "--dataset=photos", "--device=cpu"]
    began = time.perf_counter()
    subprocess.run(
        [*command, *flags, "--out=model", "--overwrite"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": sources},
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - began


def measure(earlier: Path, folder: Path, case: str, images: int) -> Record:
    (flags, epochs), rates = _CASES[case, images], {}
    for name, checkout in (("earlier", earlier), ("now", _HERE)):
        short, long = (
            seconds(checkout, folder, [*flags, f"--epochs={n}"]) for n in (2, 2 + epochs)
        )
        rates[name] = round(epochs * images / (long - short))
    return rates | {"ratio": round(rates["now"] / rates["earlier"], 2)}


def main() -> None:
    parser = study_parser(__doc__, "folder-throughput")
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT")
    options = parser.parse_args()
    earlier = options.against.resolve()
    for case, images in _CASES:
        with tempfile.TemporaryDirectory() as name:
            write_folder(Path(name) / "photos", images)
            (Path(name) / "light.py").write_text(_LIGHT)
            key = {"network": case, "images": images, "against": earlier.name}
            options.records.once(key, measure, earlier, Path(name), case, images)
    print_table(options.records.read())


if __name__ == "__main__":
    main()
