"""Try the project out on a GPU, and write one file that says how it went.

It runs the device tests, a short CIFAR-10 table with ResNet-18, and three benchmarks. A part that
fails is recorded, and the others still run.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import torch

import gccs_bench
from gccs_bench.data import load_dataset
from gccs_bench.experiment import Schedule
from gccs_bench.storage import installed_version
from gccs_bench.training import fastest_precision
from gccs_plugin.torch_guards.devices import device_name

from . import step_cost, throughput
from .audit.measuring import Contest
from .audit.peers import REFERENCE
from .records import Record

_ROOT = Path(__file__).parent.parent.parent
_PACKAGES = ("gccs-plugin", "torch", "torchvision", "timm", "adversarial-robustness-toolbox")
_TAIL = 6000


@dataclass(frozen=True)
class Size:
    dataset: str
    model: str
    epochs: int
    images: int
    eps: float  # Small enough for models that no adversary trained.
    effort: str
    pairs: int
    tests: str


FULL = Size("cifar10", "resnet18-small", 3, 100, 1 / 255, "standard", 40, "")
SMALL = Size("digits", "small", 3, 4, 0.3, "quick", 1, "test_the_losses_never_wait")


@dataclass(frozen=True)
class Check:
    size: Size
    device: torch.device
    dataset: str
    data_dir: Path
    folder: Path

    def device_tests(self) -> Record:
        return _python("-m", "pytest", "-q", "-k", self.size.tests, _ROOT / "tests/device")

    def table(self) -> Record:
        options = {"dataset": self.dataset, "data-dir": self.data_dir, "device": self.device}
        options |= {name: getattr(self.size, name) for name in ("model", "epochs", "eps", "effort")}
        options |= {"attack-images": self.size.images, "jsma-images": 4, "curve-images": 0}
        options |= {"defenses": "cross-entropy,gccs", "tuning": "never", "out": self.folder}
        return _python("-m", "gccs_bench", "table", *(f"--{k}={v}" for k, v in options.items()))

    def step_cost(self) -> Record:
        return step_cost.measure(10, 32, self.size.images, self.size.pairs, self.device)

    def throughput(self) -> Record:
        data = load_dataset(self.dataset, self.data_dir)
        schedule = Schedule(epochs=2, precision=fastest_precision(self.device))
        return throughput.measure(data, schedule, self.device)

    def audit(self) -> Record:
        model = gccs_bench.load(self.folder / "checkpoints/gccs-seed0.safetensors").to(self.device)
        x, y = load_dataset(self.dataset, self.data_dir).test.sample(self.size.images).tensors()
        contest = Contest(model, x.to(self.device), y.to(self.device), "linf", self.size.eps)
        contest.audit("quick")  # Warms the kernels for both.
        return {"audit": contest.audit(), REFERENCE: contest.peer(REFERENCE)}


def _python(*arguments: object) -> Record:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    printed = (done.stderr + done.stdout)[-_TAIL:].splitlines()
    return {"passed": done.returncode == 0, "printed": printed}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--small", action="store_true", help="on digits, and on a CPU if need be")
    parser.add_argument("--cifar10", default=FULL.dataset, help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args(arguments)
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None and not options.small:
        print("PyTorch sees no GPU here, so nothing was checked. --small runs on the CPU.")
        return 1
    device = torch.device(found.type, 0) if found else torch.device("cpu")
    size, dataset = (SMALL, SMALL.dataset) if options.small else (FULL, options.cifar10)

    parts: dict[str, Record] = {}
    machine = {"device": device_name(device), "system": platform.platform(), "small": options.small}
    report = machine | {name: installed_version(name) for name in _PACKAGES} | {"parts": parts}
    with tempfile.TemporaryDirectory() as folder:
        check = Check(size, device, dataset, options.data_dir, Path(folder))
        for part in (
            check.device_tests,
            check.table,
            check.step_cost,
            check.throughput,
            check.audit,
        ):
            began = time.perf_counter()
            try:
                record = {"passed": True} | part()
            except Exception:  # Finding such failures is the point.
                record = {"passed": False, "printed": traceback.format_exc().splitlines()}
            parts[part.__name__] = record | {"seconds": round(time.perf_counter() - began)}
            options.out.write_text(json.dumps(report, indent=1) + "\n")
            print(part.__name__, "passed" if record["passed"] else "FAILED", flush=True)
    print(f"Wrote {options.out}. Please send it in, whether or not all passed.")
    return int(not all(record["passed"] for record in parts.values()))


if __name__ == "__main__":
    raise SystemExit(main())
