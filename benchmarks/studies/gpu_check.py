"""Try the project out on a GPU, and write one file that says how it went.

It needs no network: its images are the digits, enlarged to CIFAR-10's shape. A part that fails is
recorded, and the others still run.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch
from torch import nn

import gccs_bench
import gccs_plugin
from gccs_bench.data.dataset import DataSplits
from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.devices import device_name
from gccs_bench.models.networks import build_network
from gccs_bench.storage.work import installed_version

from . import adversarial_step, step_cost
from .audit.measuring import Contest, audit_beside_autoattack
from .records import Record
from .training.bench import write_arrays

_ROOT = Path(__file__).parent.parent.parent
_PACKAGES = ("gccs-plugin", "torch", "torchvision", "timm", "adversarial-robustness-toolbox")
_TAIL, _BATCH, _EPS = 6000, 64, 0.1
_LEAST_ACCURACY = 0.8  # Any training that works passes it on the digits.


@dataclass(frozen=True)
class Size:
    side: int | None
    model: str
    epochs: int
    images: int
    timed_steps: int
    tests: str


FULL = Size(32, "preact-resnet18", 10, 128, 40, "")
SMALL = Size(None, "small", 4, 4, 1, "test_a_stock_backbone")


@dataclass(frozen=True)
class Check:
    size: Size
    device: torch.device
    folder: Path
    data_file: Path
    data: DataSplits

    def parts(self) -> dict[str, Callable[[], Record]]:
        size, device = self.size, self.device
        ways = {"fp32": "--precision=fp32", "bf16": "--precision=bf16", "compile": "--compile"}
        if device.type == "cuda":
            ways["cuda_graphs"] = "--cuda-graphs"
        timed = size.images, size.timed_steps, device
        return {
            "device_tests": partial(tests_passed, self.folder, _ROOT / "tests/device", size.tests),
            **{name: partial(self.training, name, flag) for name, flag in ways.items()},
            "fp16": self.own_loop_in_fp16,
            "table": self.table,
            "step_cost": partial(step_cost.measure, 10, 32, *timed),
            "adversarial_step": partial(adversarial_step.measure, size.model, 1, *timed),
            "audit": self.audit,
        }

    def training(self, name: str, flag: str) -> Record:
        out = self.folder / f"{name}.safetensors"
        record = self._command("train", flag, "--defense=gccs+n-fgsm", "--optimizer=muon", out=out)
        return record | self._learnt(gccs_bench.load(out)) if record["passed"] else record

    def own_loop_in_fp16(self) -> Record:
        torch.manual_seed(0)
        network = build_network(self.size.model, self.data.shape, 10)
        model = gccs_plugin.wrap(network.to(self.device), 10, input_shape=self.data.shape).train()
        optimizer = torch.optim.AdamW(model.parameters(), 0.002)
        scaler, criterion = torch.GradScaler(self.device.type), model.criterion()
        for x, y in [*self.data.train.batches(_BATCH)] * self.size.epochs:
            with torch.autocast(self.device.type, torch.float16):
                loss = gccs_plugin.robust_loss(model, criterion, x, y, eps=_EPS / 2)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return self._learnt(model.eval())

    def table(self) -> Record:
        rows = "--defenses=cross-entropy,gccs,jacobian", "--tuning=never", "--effort=quick"
        sizes = f"--attack-images={self.size.images}", "--jsma-images=4", "--curve-images=0"
        return self._command("table", *rows, *sizes, out=self.folder / "table")

    def audit(self) -> Record:
        model = gccs_bench.load(self.folder / "fp32.safetensors").to(self.device)
        x, y = (one.to(self.device) for one in self.data.test.sample(self.size.images).tensors())
        return audit_beside_autoattack(Contest(model, x, y, "linf", 3 * _EPS))

    def _command(self, command: str, *flags: str, out: Path) -> Record:
        options = {"dataset": self.data_file, "device": self.device, "eps": _EPS, "out": out}
        options |= {"model": self.size.model, "epochs": self.size.epochs, "batch-size": _BATCH}
        shared = (f"--{name}={value}" for name, value in options.items())
        return _python("-m", "gccs_bench", command, *flags, *shared)

    def _learnt(self, model: nn.Module) -> Record:
        accuracy = float(correct(model.to(self.device), self.data.test).double().mean())
        return {"passed": accuracy >= _LEAST_ACCURACY, "accuracy": round(accuracy, 3)}


def tests_passed(folder: Path, tests: Path, chosen: str = "") -> Record:
    """A test that was skipped has not passed."""
    summary = folder / "tests.xml"
    record = _python("-m", "pytest", "-q", "-rs", "-k", chosen, f"--junit-xml={summary}", tests)
    counts = ElementTree.parse(summary).getroot()[0].attrib
    record |= {name: int(counts[name]) for name in ("tests", "skipped")}
    return record | {"passed": record["passed"] and not record["skipped"]}


def _python(*arguments: object) -> Record:
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    printed = (done.stderr + done.stdout)[-_TAIL:].splitlines()
    return {"passed": done.returncode == 0, "printed": printed}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--small", action="store_true", help="briefly, and on a CPU if need be")
    options = parser.parse_args(arguments)
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None and not options.small:
        print("PyTorch sees no GPU here, so nothing was checked. --small runs on the CPU.")
        return 1
    device = torch.device(found.type, 0) if found else torch.device("cpu")
    size, digits = SMALL if options.small else FULL, load_dataset("digits")

    parts: dict[str, Record] = {}
    machine = {"device": device_name(device), "system": platform.platform(), "small": options.small}
    report = machine | {name: installed_version(name) for name in _PACKAGES} | {"parts": parts}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "digits.npz")
        write_arrays(file, size.side, train=digits.train, test=digits.test)
        check = Check(size, device, Path(folder), file, load_dataset(str(file)))
        for name, part in check.parts().items():
            began = time.perf_counter()
            try:
                record = {"passed": True} | part()
            except Exception:  # Finding such failures is the point.
                record = {"passed": False, "printed": traceback.format_exc().splitlines()}
            parts[name] = record | {"seconds": round(time.perf_counter() - began)}
            options.out.write_text(json.dumps(report, indent=1) + "\n")
            print(name, "passed" if record["passed"] else "FAILED", flush=True)
    print(f"Wrote {options.out}. Please send it in, whether or not all passed.")
    return int(not all(record["passed"] for record in parts.values()))


if __name__ == "__main__":
    raise SystemExit(main())
