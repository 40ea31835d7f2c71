"""The audit beside reference AutoAttack (standard version): strength and time, in one run.

The cascade's constants were tuned on the "tuning" models only; quote the "held-out" ones.
Give it cores that nothing else uses. Models are trained once and kept in --models.
"""

import argparse
import time
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn

import _models
import _records
import gccs_bench
from gccs_bench._audit._reference import autoattack
from gccs_bench._data import load_dataset
from gccs_bench._options import number
from gccs_bench._trainer import Setup
from gccs_bench._training import Schedule, fastest_precision

# Epochs, and the eps of adversarial training.
TRAINING = {"mnist": (3, 0.1), "fashion-mnist": (3, 0.1), "cifar10": (4, 4 / 255)}
# Each eps leaves 20 to 70% of the images standing.
CASES = {
    "tuning": [
        ("fashion-mnist", "cross-entropy", "linf", "4/255"),
        ("fashion-mnist", "pgd-at", "linf", "0.15"),
        ("cifar10", "gccs", "linf", "1/255"),
        ("cifar10", "jacobian=0.03", "linf", "4/255"),
        ("cifar10", "gccs", "l2", "0.15"),
        ("mnist", "gccs", "linf", "0.08"),
    ],
    "held-out": [
        ("fashion-mnist", "gccs", "linf", "6/255"),
        ("fashion-mnist", "jacobian=0.03", "linf", "0.07"),
        ("cifar10", "cross-entropy", "linf", "1/255"),
        ("cifar10", "pgd-at", "linf", "6/255"),
        ("fashion-mnist", "gccs", "l2", "0.3"),
        ("cifar10", "pgd-at", "l2", "0.75"),
        ("mnist", "mmc", "linf", "0.08"),
    ],
}


def measure(model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: str) -> _records.Record:
    gccs_bench.audit(model, x[:8], y[:8], eps=eps, norm=norm)  # Warms the kernels for both.
    began = time.perf_counter()
    report = gccs_bench.audit(model, x, y, eps=eps, norm=norm)
    between = time.perf_counter()
    examples = autoattack(model, x, y, eps, norm, seed=0)
    ended = time.perf_counter()
    with torch.no_grad():
        survived = report.correct & (model(examples).argmax(dim=1) == y)
    return {
        "clean": round(100 * report.clean, 2),
        "audit": round(100 * report.robust, 2),
        "reference": round(100 * survived.double().mean().item(), 2),
        "only_audit_broke": int((survived & ~report.survived).sum()),
        "only_reference_broke": int((~survived & report.survived).sum()),
        "audit_seconds": round(between - began, 2),
        "reference_seconds": round(ended - between, 2),
        "warnings": report.warnings,
    }


def summarise(path: Path) -> None:
    for half in CASES:
        if records := [record for record in _records.read(path) if record["half"] == half]:
            gaps = [record["audit"] - record["reference"] for record in records]
            ours, theirs = (
                sum(record[f"{who}_seconds"] for record in records)
                for who in ("audit", "reference")
            )
            print(
                f"{half}: audit minus reference {mean(gaps):+.2f} points on average and "
                f"{max(gaps):+.2f} at most; {theirs / ours:.0f} times faster"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--halves", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--models", type=Path, default=Path("runs/audit-models"))
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "audit.jsonl")
    options = parser.parse_args()

    sources = {name: name for name in TRAINING} | {"cifar10": options.cifar10}
    data = {name: load_dataset(source, options.data_dir) for name, source in sources.items()}
    for half in options.halves:
        for name, defense, norm, eps in CASES[half]:
            case = {"half": half, "dataset": name, "defense": defense, "norm": norm, "eps": eps}
            if not _records.has(options.out, {**case, "images": options.images}):
                epochs, training_eps = TRAINING[name]
                schedule = Schedule(epochs, precision=fastest_precision(torch.device("cpu")))
                setup = Setup("small", schedule, training_eps, attack_steps=3)
                path = options.models / f"{name}-{defense.partition('=')[0]}.safetensors"
                model = _models.trained(path, data[name], setup, defense, seed=0)
                x, y = data[name].test.sample(options.images).tensors()
                result = measure(model, x, y, number(eps), norm)
                _records.append(options.out, {**case, "images": options.images, **result})
    summarise(options.out)


if __name__ == "__main__":
    main()
