"""Does any gap in a tuned table come from the tuning, and not from the defenses?

The rows are tuned as `gccs table` tunes them by default. Each is then trained at the learning rate
and weight decay of every row, and audited on test images. Two things must not happen: a gap that
vanishes at the leader's settings, and a row that gains over 5 points at another row's settings at
no loss of clean accuracy.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import permutations, product
from pathlib import Path
from typing import Any

import numpy as np

import gccs_bench
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.experiment import Experiment, read_options
from gccs_bench.preparation import build_trainer
from gccs_bench.results import CLEAN, RESULTS_FILE, WORST_CASE, Outcomes, Tuning, read_results
from gccs_bench.statistics import Comparison, paired_difference
from gccs_bench.training import correct
from gccs_plugin import GCCSClassifier

from .records import Record, Records, percent, print_table, signed, study_parser

_FEW_IMAGES = {"defenses": "cross-entropy,gccs,pgd-at", "train_images": 2000}
CASES: dict[str, dict[str, Any]] = {
    "digits": {},
    "fashion-mnist": _FEW_IMAGES,
    "cifar10": _FEW_IMAGES,
}
_ATTACKED, _LARGE_GAIN = 500, 0.05

Optimizer = tuple[float, float]  # The learning rate and the weight decay.
Cells = dict[tuple[str, Optimizer], list[Record]]  # A record for each seed.


class TunedRows:
    def __init__(self, arguments: dict[str, Any], folder: Path) -> None:
        gccs_bench.table(**arguments, tune_only=True, out=folder)
        self.tuning: dict[str, Tuning] = read_results(folder / RESULTS_FILE).tuning
        self.selected = {row: one.hyperparameters.optimizer for row, one in self.tuning.items()}
        self.trainer = build_trainer(read_options(Experiment, arguments))
        self.baseline = cache(lambda seed: self.trained(BASELINE, self.selected[BASELINE], seed))

    def trained(self, row: str, optimizer: Optimizer, seed: int) -> GCCSClassifier:
        rate, decay = optimizer
        defense = replace(Defense.parse(row), learning_rate=rate, weight_decay=decay)
        if (setting := self.tuning[row].pick) is not None:
            defense = defense.with_setting(setting)
        start = self.baseline(seed) if defense.fine_tuned else None
        return self.trainer.fit(defense, seed, start=start)[0]

    def measure(self, row: str, optimizer: Optimizer, seed: int) -> Record:
        model, test = self.trained(row, optimizer, seed), self.trainer.data.test
        x, y = test.sample(_ATTACKED).tensors()
        report = gccs_bench.audit(model, x, y, eps=self.trainer.setup.training_eps)
        return {
            "selected": optimizer == self.selected[row],
            CLEAN: Outcomes.of(correct(model, test.sample(4 * _ATTACKED))),
            WORST_CASE: Outcomes.of(report.survived),
        }


def gap(ours: list[Record], theirs: list[Record], column: str = WORST_CASE) -> Comparison:
    sides = ([Outcomes(**one[column]).unpacked() for one in side] for side in (ours, theirs))
    return paired_difference(*map(np.stack, sides))


def vanishing_gaps(cells: Cells, selected: dict[str, Optimizer]) -> Iterator[str]:
    """Significant gaps of which less than half is left, and that within noise."""
    for leader, trailing in permutations(selected, 2):
        ahead, moved = cells[leader, selected[leader]], cells[trailing, selected[leader]]
        before, after = gap(ahead, cells[trailing, selected[trailing]]), gap(ahead, moved)
        shrinks = after.interval[0] <= 0 and after.difference < before.difference / 2
        if before.interval[0] > 0 and shrinks:
            clean = signed(gap(ahead, moved, CLEAN))
            yield (
                f"{leader} leads {trailing} by {signed(before)}, but at its own settings by "
                f"{signed(after)}, with {clean} in clean accuracy."
            )


def missed_gains(cells: Cells, selected: dict[str, Optimizer]) -> Iterator[str]:
    for (row, optimizer), moved in cells.items():
        own = cells[row, selected[row]]
        gain, clean = gap(moved, own), gap(moved, own, CLEAN)
        if gain.difference > _LARGE_GAIN and clean.difference >= 0:
            yield f"{row} gains {signed(gain)} at {optimizer}, and {signed(clean)} clean."


def summarise(records: Records, dataset: str) -> None:
    groups = records.grouped("row", "rate", "decay", dataset=dataset)
    cells: Cells = {
        (row, (rate, decay)): sorted(runs, key=lambda run: run["seed"])
        for (row, rate, decay), runs in groups.items()
    }
    selected = {row: optimizer for (row, optimizer), runs in cells.items() if runs[0]["selected"]}
    print(f"{dataset}: clean / worst case at each rate and decay, with the selected in bold.\n")
    lines: dict[str, Record] = {row: {"Defense": row} for row in selected}
    for (row, (rate, decay)), runs in cells.items():
        text = f"{percent(runs, CLEAN):.1f} / {percent(runs, WORST_CASE):.1f}"
        lines[row][f"{rate:g}, {decay:g}"] = f"**{text}**" if runs[0]["selected"] else text
    print_table(lines.values())
    faults = [*vanishing_gaps(cells, selected), *missed_gains(cells, selected)]
    print("\n".join(faults or ["No gap vanishes, and no row misses a large gain."]), end="\n\n")


def main() -> None:
    parser = study_parser(__doc__, "fair-tuning")
    parser.add_argument("--datasets", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--tables", type=Path, default=Path("runs/fair-tuning"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for dataset in options.datasets:
        source = options.cifar10 if dataset == "cifar10" else dataset
        arguments = CASES[dataset] | {"dataset": source, "data_dir": options.data_dir}
        rows = TunedRows(arguments, options.tables / dataset)
        optimizers = sorted(set(rows.selected.values()))
        for seed, row, optimizer in product(range(options.seeds), rows.selected, optimizers):
            key = {"dataset": dataset, "row": row, "seed": seed}
            key |= {"rate": optimizer[0], "decay": optimizer[1]}
            options.records.once(key, rows.measure, row, optimizer, seed)
        summarise(options.records, dataset)


if __name__ == "__main__":
    main()
