"""The time of each command on a folder of JPEGs, and of `gccs train` beside a plain loop.

The network is so small that our own work shows, as it would on a GPU. Each job runs in a fresh
process, and is timed from start to end. The last column is the processor time outside the network's
forward and backward passes. Run it on an idle Linux or macOS machine.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from .records import Record, print_table, study_parser

_CLASSES, _SIDE, _SMALL_FOLDER = 10, 224, 100
_NETWORK = '''
import time
from torch import nn

def record(began):
    with open("network-seconds.txt", "a") as file:
        print(time.process_time() - began, file=file)

class Timed(nn.Sequential):
    """It records the processor time of its forward and backward passes."""

    def forward(self, x):
        began = time.process_time()
        z = first = self[0](x)
        for layer in list(self)[1:]:
            z = layer(z)
            first = first if first.grad_fn else z
        record(began)
        if z.grad_fn:
            starts = []
            z.grad_fn.register_prehook(lambda _: starts.append(time.process_time()))
            first.grad_fn.register_hook(lambda *_: record(starts.pop()) if starts else None)
        return z

def build(num_classes=10):
    layers = nn.Upsample(28), nn.Conv2d(3, 8, 2, stride=2), nn.BatchNorm2d(8), nn.ReLU()
    return Timed(*layers, nn.Flatten(), nn.Linear(8 * 14 * 14, num_classes))
'''
_IMAGE_FOLDER = """
import sys, torch, network
from torch.utils.data import DataLoader
from torchvision import datasets, transforms as T

def folder(split, *steps):
    return datasets.ImageFolder(f"images/{split}", T.Compose([*steps, T.ToTensor()]))

workers = torch.get_num_threads()
"""
_PLAIN_LOOP = """
crop = [T.RandomCrop(224, padding=28), T.RandomHorizontalFlip()] if sys.argv[1] != "none" else []
model = network.build()
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(folder("train", *crop), 128, True, num_workers=workers, persistent_workers=True)
for epoch in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
with torch.no_grad():
    test = DataLoader(folder("test"), 128, num_workers=workers)
    print(sum(int((model(x).argmax(1) == y).sum()) for x, y in test))
torch.save(model.state_dict(), "plain.pth")
"""
_PYTHON_AUDIT = """
import gccs_bench
images = torch.utils.data.Subset(test := folder("test"), range(0, len(test), len(test) // 20))
model = gccs_bench.load("none.safetensors", model="network:build")
print(gccs_bench.audit(model, DataLoader(images, 128), eps=2 / 255, effort="quick"))
"""
_PYTHON_HARDEN = """
import gccs_bench
model = gccs_bench.load("none.safetensors", model="network:build")
print(gccs_bench.harden(
    model, folder("train"), folder("test"), epochs=1,
    eps=2 / 255, max_clean_drop=1, attack_images=20, effort="quick", device="cpu",
))
"""
_PYTHON_TABLE = """
import gccs_bench
print(gccs_bench.table(
    dataset="images", model="network:build", defenses="gccs", epochs=1, tuning="never",
    attacks="pgd", curve_images=0, attack_images=20, effort="quick", device="cpu", out="python",
    eps=2 / 255,
))
"""
_DATA = "--dataset images --model network:build --device cpu"
_ATTACKS = "--eps 2/255 --attack-images 20 --effort quick"
_AUGMENTATIONS = ("none", "crop-flip")


def _gccs(flags: str) -> list[str]:
    return ["-m", "gccs_bench", *shlex.split(flags)]


def jobs() -> dict[str, list[str]]:
    """Return Python's arguments for each job. Later jobs read what earlier ones wrote."""
    training = {}
    for kind in _AUGMENTATIONS:
        training[f"plain loop, augmentation {kind}"] = ["-c", _IMAGE_FOLDER + _PLAIN_LOOP, kind]
        training[f"gccs train, augmentation {kind}"] = _gccs(
            f"train {_DATA} --defense cross-entropy --epochs 5 --batch-size 128 --optimizer adamw "
            f"--augmentation {kind} --workers {torch.get_num_threads()} --out {kind}.safetensors"
        )
    return training | {
        "gccs audit": _gccs(f"audit none.safetensors {_DATA} {_ATTACKS} --out audit"),
        "gccs harden": _gccs(
            f"harden none.safetensors {_DATA} {_ATTACKS} --epochs 1 "
            "--max-clean-drop 1 --out hardened"
        ),
        "gccs table": _gccs(
            f"table {_DATA} {_ATTACKS} --defenses gccs --epochs 1 --tuning never --attacks pgd "
            "--curve-images 0 --out table"
        ),
        "gccs report": _gccs("report table"),
        "audit()": ["-c", _IMAGE_FOLDER + _PYTHON_AUDIT],
        "harden()": ["-c", _IMAGE_FOLDER + _PYTHON_HARDEN],
        "table()": ["-c", _PYTHON_TABLE],
    }


def write_folder(root: Path, images: int) -> None:
    """Write smooth, grainy pictures that compress as photos do. A fifth are test images."""
    generator = np.random.default_rng(0)
    patterns = generator.uniform(40, 215, (_CLASSES, 7, 7, 3))
    grain = generator.normal(0, 6, (2 * _SIDE, 2 * _SIDE, 1)).astype(np.int16).repeat(3, axis=2)
    for index in range(images):
        label, is_test = index % _CLASSES, index // _CLASSES % 5 == 0
        coarse = 0.3 * patterns[label] + 0.7 * generator.uniform(20, 235, (7, 7, 3))
        smooth = Image.fromarray(coarse.astype(np.uint8)).resize((_SIDE, _SIDE))
        top, left = generator.integers(_SIDE, size=2)
        pixels = np.asarray(smooth) + grain[top : top + _SIDE, left : left + _SIDE]
        folder = root / ("test" if is_test else "train") / f"class{label}"
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        picture.save(folder / f"{index}.jpg", quality=90)


def measure(folder: Path, images: int, arguments: list[str]) -> Record:
    if not (folder / "images").exists():
        write_folder(folder / "images", images)
        (folder / "network.py").write_text(_NETWORK)
    (log := folder / "network-seconds.txt").write_text("")
    before, began = os.times(), time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    seconds, after = time.perf_counter() - began, os.times()
    # With status 1, `gccs harden` has run to its end but gained no robust accuracy.
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        raise SystemExit(done.stderr)
    processor = sum(after[2:4]) - sum(before[2:4])
    in_network = sum(map(float, log.read_text().split()))
    return {
        "seconds": round(seconds, 1),
        "processor_seconds": round(processor, 1),
        "outside_the_network": round(processor - in_network, 1),
    }


def main() -> None:
    parser = study_parser(__doc__, "folder-speed")
    parser.add_argument("--images", type=int, nargs="+", default=[10_000, _SMALL_FOLDER])
    options = parser.parse_args()
    records = options.records
    for images in options.images:
        if len(records.read(images=images)) < len(jobs()):
            records.forget(images=images)  # The files that its later jobs need are gone.
        with tempfile.TemporaryDirectory() as folder:
            for job, arguments in jobs().items():
                key = {"images": images, "job": job}
                records.once(key, measure, Path(folder), images, arguments)
    print_table(records.read())
    seconds = {one["job"]: one["seconds"] for one in records.read(images=max(options.images))}
    for kind in _AUGMENTATIONS:
        plain, ours = (
            seconds[f"{job}, augmentation {kind}"] for job in ("plain loop", "gccs train")
        )
        print(f"With augmentation {kind}, gccs train is {plain / ours:.2f} times as fast.")


if __name__ == "__main__":
    main()
