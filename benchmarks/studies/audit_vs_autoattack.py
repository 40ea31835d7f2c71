"""The audit beside reference AutoAttack (standard version): strength and time, in one run.

The cascade's constants were tuned on the "tuning" models only; quote the "held-out" ones.
Give it cores that nothing else uses. Models are trained once and kept in --models.
"""

import time
from fractions import Fraction
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn

import gccs_bench
from gccs_adapters.attacks import Threat, perturb
from gccs_bench.attacks import AutoAttack
from gccs_bench.data import Dataset, load_dataset
from gccs_bench.training import Schedule, Setup, fastest_precision
from gccs_plugin.common.norms import NORMS

from .models import trained
from .records import Record, Records, print_table, study_parser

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


def measure(model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: str) -> Record:
    gccs_bench.audit(model, x[:8], y[:8], eps=eps, norm=norm)  # Warms the kernels for both.
    began = time.perf_counter()
    report = gccs_bench.audit(model, x, y, eps=eps, norm=norm)
    between = time.perf_counter()
    examples = perturb(AutoAttack(), model, x, y, Threat(NORMS[norm](), eps))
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


def measure_case(case: Record, data: Dataset, models: Path) -> Record:
    epochs, training_eps = TRAINING[case["dataset"]]
    schedule = Schedule(epochs, precision=fastest_precision(torch.device("cpu")))
    setup = Setup("small", schedule, training_eps, attack_steps=3)
    path = models / f"{case['dataset']}-{case['defense'].partition('=')[0]}.safetensors"
    model = trained(path, data, setup, case["defense"], seed=0)
    x, y = data.test.sample(case["images"]).tensors()
    return measure(model, x, y, float(Fraction(case["eps"])), case["norm"])


def summarise(records: Records) -> None:
    shown: tuple[str, ...] = ("half", "dataset", "defense", "norm", "eps", "audit", "reference")
    shown += ("audit_seconds", "reference_seconds")
    print_table({name: record[name] for name in shown} for record in records.read())
    totals = []
    for (half,), cases in records.grouped("half").items():
        gaps = [case["audit"] - case["reference"] for case in cases]
        ours, theirs = (sum(case[name] for case in cases) for name in shown[-2:])
        gap = {"audit minus reference": f"{mean(gaps):+.2f}", "at most": f"{max(gaps):+.2f}"}
        totals.append({"half": half, **gap, "times faster": round(theirs / ours)})
    print_table(totals)


def main() -> None:
    parser = study_parser(__doc__, "audit")
    parser.add_argument("--halves", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--models", type=Path, default=Path("runs/audit-models"))
    parser.add_argument("--images", type=int, default=200)
    options = parser.parse_args()

    sources = {name: name for name in TRAINING} | {"cifar10": options.cifar10}
    data = {name: load_dataset(source, options.data_dir) for name, source in sources.items()}
    for half in options.halves:
        for name, defense, norm, eps in CASES[half]:
            case = {"half": half, "dataset": name, "defense": defense, "norm": norm, "eps": eps}
            key = case | {"images": options.images}
            options.records.once(key, measure_case, key, data[name], options.models)
    summarise(options.records)


if __name__ == "__main__":
    main()
