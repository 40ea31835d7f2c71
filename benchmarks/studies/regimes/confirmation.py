"""GCCS against the search's baselines on test images, by the size of the training set.

Each size is a table, in the folder `regimes` beside --out. That of 1,000 images is the comparison
in benchmarks/regimes/confirmation-*.toml. The others take as many steps, and follow sizes-*.toml.
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

import gccs_bench
from gccs_adapters.attacks import perturb
from gccs_bench import cli
from gccs_bench.attacks import AutoAttack
from gccs_bench.data import Dataset
from gccs_bench.defenses import Defense
from gccs_bench.results import WORST_CASE, Outcomes, Results, read_results
from gccs_bench.training import Trainer, fastest_precision
from gccs_plugin.common.devices import CPU

from ..records import RESULTS, Record, Records, percent, print_table, study_parser
from ..sources import TITLES, add_data_options, load, source
from .leads import Tables, gccs_row, plot, summarise

_CONFIGS = RESULTS.parent / "regimes"
_TUNED_SIZE, _SIZES = 1000, (500, 1000, 5000)
_IMAGES_SEEN = 40 * _TUNED_SIZE
_AUTOATTACKED, _TIMED_PAIRS = 200, 15


def folder_of(records: Records, dataset: str, size: int) -> Path:
    suffix = "" if size == _TUNED_SIZE else f"-{size}"
    return records.path.parent / "regimes" / f"confirmation-{dataset}{suffix}"


def flags(dataset: str, size: int) -> list[str]:
    if size == _TUNED_SIZE:
        return [f"--config={_shortened(_CONFIGS / f'confirmation-{dataset}.toml')}"]
    config = _shortened(_CONFIGS / f"sizes-{dataset}.toml")
    return [f"--config={config}", f"--train-images={size}", f"--epochs={_IMAGES_SEEN // size}"]


def _shortened(path: Path) -> Path:
    """A table records its command, which should not name this machine's folders."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def autoattack(data: Dataset, folder: Path, results: Results, row: str) -> Record:
    """On the first of the images that the audit attacked, at the first seed."""
    run = next(run for run in results.runs if run.row == row)
    model = gccs_bench.load(folder / str(run.checkpoint)).eval()
    x, y = data.test.sample(results.protocol.attacks.test_images)[:_AUTOATTACKED].tensors()
    attacked = perturb(AutoAttack(), model, x, y, results.protocol.threat, seed=run.seed)
    with torch.no_grad():
        standing = (model(x).argmax(dim=1) == y) & (model(attacked).argmax(dim=1) == y)
    audited = torch.from_numpy(run.outcomes[WORST_CASE].unpacked()[: len(y)])
    return {"autoattack": Outcomes.of(standing), "audit": Outcomes.of(audited)}


def training_time(data: Dataset, results: Results, row: str) -> Record:
    """The median ratio to PGD-AT's. Their runs alternate, so drift hits both alike."""
    setup = results.protocol.training
    # Emulated bf16 would slow the network down, and so hide the loss's own cost.
    schedule = replace(setup.schedule, precision=fastest_precision(CPU))
    trainer = Trainer(data, replace(setup, schedule=schedule), CPU)
    baseline = next(run.row for run in results.runs if run.row.startswith("pgd-at"))

    def seconds(name: str) -> float:
        began = time.perf_counter()
        trainer.fit(Defense.parse(name), seed=0, epochs=2)
        return time.perf_counter() - began

    ratios = [seconds(row) / seconds(baseline) for _ in range(_TIMED_PAIRS)]
    return {"ratio": round(median(ratios), 3), "precision": schedule.precision}


def confirm(dataset: str, size: int, options: argparse.Namespace) -> None:
    folder = folder_of(options.records, dataset, size)
    data_flags = [f"--dataset={source(dataset, options)}", f"--data-dir={options.data_dir}"]
    if status := cli.main(
        ["table", *flags(dataset, size), *data_flags, f"--out={_shortened(folder)}"]
    ):
        raise SystemExit(status)
    if size != _TUNED_SIZE:
        return
    data, results = load(dataset, options), read_results(folder / "results.json")
    ours = gccs_row(run.row for run in results.runs)
    for row in (results.gain_over, ours):
        key = {"kind": "autoattack", "dataset": dataset, "row": row}
        options.records.once(key, autoattack, data, folder, results, row)
    if options.time:
        key = {"kind": "time", "dataset": dataset, "row": ours}
        options.records.once(key, training_time, data, results, ours)


def finished(records: Records) -> Tables:
    files = {
        (dataset, size): folder_of(records, dataset, size) / "results.json"
        for dataset in TITLES
        for size in _SIZES
    }
    return {key: read_results(path) for key, path in files.items() if path.exists()}


def main() -> None:
    parser = study_parser(__doc__, "confirmation")
    add_data_options(parser)
    parser.add_argument("--sizes", type=int, nargs="*", choices=_SIZES, default=_SIZES)
    parser.add_argument("--time", action="store_true", help="time training; it needs an idle CPU")
    parser.add_argument("--plot", type=Path, help="a .png, .pdf or .svg file to draw the plot in")
    options = parser.parse_args()
    for dataset in options.datasets:
        for size in options.sizes:
            confirm(dataset, size, options)
    summarise(tables := finished(options.records))
    print_table(
        {"Data": record["dataset"], "Row": record["row"]}
        | {attack: f"{percent([record], attack):.1f}" for attack in ("audit", "autoattack")}
        for record in options.records.read(kind="autoattack")
    )
    for record in options.records.read(kind="time"):
        print(f"{record['dataset']}: GCCS trains in {record['ratio']} of PGD-AT's time.")
    if options.plot:
        plot(tables, options.plot)


if __name__ == "__main__":
    main()
