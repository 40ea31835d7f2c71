"""GCCS against the baselines with adversarial training on 1,000 images.

Each data set is a table, from benchmarks/regimes/, in the folder `regimes` beside --out.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch

import gccs_bench
from gccs_adapters.attacks import perturb
from gccs_bench import cli
from gccs_bench.attacks import AutoAttack
from gccs_bench.data import Dataset
from gccs_bench.defenses import Defense
from gccs_bench.experiment import Training
from gccs_bench.results import CLEAN, WORST_CASE, Outcomes, Results, read_results
from gccs_bench.statistics import Comparison, paired_difference
from gccs_bench.training import Trainer, fastest_precision
from gccs_plugin.torch_guards.devices import CPU

from ..records import RESULTS, Record, Records, percent, print_table, signed, study_parser
from ..sources import TITLES, add_data_options, load, source

_CONFIGS = RESULTS.parent / "regimes"
_COLUMNS = {WORST_CASE: "Worst case", CLEAN: "Clean"}
_AUTOATTACKED, _TIMED_PAIRS = 200, 15


def folder_of(records: Records, dataset: str) -> Path:
    return records.path.parent / "regimes" / f"confirmation-{dataset}"


def _shortened(path: Path) -> Path:
    """A table records its command, which should not name this machine's folders."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def autoattack(data: Dataset, folder: Path, results: Results, row: str) -> Record:
    """On the first of the images that the audit attacked, at the first seed."""
    run = next(run for run in results.runs if run.row == row)
    model = gccs_bench.load(folder / str(run.checkpoint)).eval()
    x, y = data.test.sample(results.protocol.settings.test_images)[:_AUTOATTACKED].tensors()
    attacked = perturb(AutoAttack(), model, x, y, results.protocol.threat, seed=run.seed)
    with torch.no_grad():
        survived = (model(x).argmax(dim=1) == y) & (model(attacked).argmax(dim=1) == y)
    audited = torch.from_numpy(run.outcomes[WORST_CASE].unpacked()[: len(y)])
    return {"autoattack": Outcomes.of(survived), "audit": Outcomes.of(audited)}


def training_time(data: Dataset, results: Results, row: str) -> Record:
    """The median ratio to PGD-AT's. Their runs alternate, so drift hits both alike."""
    # Emulated bf16 would slow the network down, and so hide the loss's own cost.
    setup = Training.of(results.protocol.settings).but(precision=fastest_precision(CPU))
    trainer = Trainer(data, setup, CPU)
    baseline = next(run.row for run in results.runs if run.row.startswith("pgd-at"))

    def seconds(name: str) -> float:
        began = time.perf_counter()
        trainer.fit(Defense.parse(name), seed=0, epochs=2)
        return time.perf_counter() - began

    ratios = [seconds(row) / seconds(baseline) for _ in range(_TIMED_PAIRS)]
    return {"ratio": round(median(ratios), 3), "precision": setup.precision}


def confirm(dataset: str, options: argparse.Namespace) -> None:
    folder = folder_of(options.records, dataset)
    flags = [f"--config={_shortened(_CONFIGS / f'confirmation-{dataset}.toml')}"]
    flags += [f"--dataset={source(dataset, options)}", f"--data-dir={options.data_dir}"]
    if status := cli.main(["table", *flags, f"--out={_shortened(folder)}"]):
        raise SystemExit(status)
    data, results = load(dataset, options), read_results(folder / "results.json")
    summarise(dataset, results)
    ours = next(run.row for run in results.runs if run.row.startswith("gccs"))
    for row in (results.gain_over, ours):
        key = {"kind": "autoattack", "dataset": dataset, "row": row}
        options.records.once(key, autoattack, data, folder, results, row)
    if options.time:
        key = {"kind": "time", "dataset": dataset, "row": ours}
        options.records.once(key, training_time, data, results, ours)


def outcomes(results: Results, row: str, column: str) -> dict[int, np.ndarray]:
    """By seed."""
    return {run.seed: run.outcomes[column].unpacked() for run in results.runs if run.row == row}


def lead(results: Results, ours: str, theirs: str, column: str) -> Comparison:
    sides = [outcomes(results, row, column) for row in (ours, theirs)]
    seeds = sorted(sides[0].keys() & sides[1].keys())
    return paired_difference(*([side[seed] for seed in seeds] for side in sides))


def summarise(dataset: str, results: Results) -> None:
    rows = list(dict.fromkeys(run.row for run in results.runs))
    print(f"{TITLES[dataset]}. Brackets are 95% intervals.\n")
    lines = []
    for row in rows:
        line: dict[str, object] = {"Row": row, "Seeds": len(outcomes(results, row, CLEAN))}
        for column, title in _COLUMNS.items():
            line[title] = f"{100 * np.mean([*outcomes(results, row, column).values()]):.1f}"
            for ours in (name for name in rows if name.startswith("gccs") and name != row):
                line[f"{title}: lead of {ours}"] = signed(lead(results, ours, row, column))
        line["Warnings"] = sum(len(run.warnings) for run in results.runs if run.row == row)
        lines.append(line)
    print_table(lines)


def main() -> None:
    parser = study_parser(__doc__, "confirmation")
    add_data_options(parser)
    parser.add_argument("--time", action="store_true", help="time training; it needs an idle CPU")
    options = parser.parse_args()
    for dataset in options.datasets:
        confirm(dataset, options)
    print_table(
        {"Data": record["dataset"], "Row": record["row"]}
        | {attack: f"{percent([record], attack):.1f}" for attack in ("audit", "autoattack")}
        for record in options.records.read(kind="autoattack")
    )
    for record in options.records.read(kind="time"):
        print(f"{record['dataset']}: GCCS trains in {record['ratio']} of PGD-AT's time.")


if __name__ == "__main__":
    main()
