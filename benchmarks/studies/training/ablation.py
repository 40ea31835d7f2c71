"""Hardening's recipe without one of its parts at a time. It never reads a test image."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from gccs_bench.hardening.recipe import Ingredients
from gccs_bench.tables.records import Outcomes

from ..records import Record, Records, lead, percent, print_table
from .bench import Bench
from .hardening import chosen_coefficient, fine_tuned, hardened, photographs

_PART, _WHOLE = "ablation", "nothing"
_CASES = ("small-fashion", "resnet18")
_ATTACKED = 500
_WITHOUT: dict[str, dict[str, Any]] = {
    _WHOLE: {},
    "features": {"feature_weight": 0},
    "overreach": {"overreaches": False},
    "warps": {"warps": False},
    "ramp": {"ramp": 0},
    "higher-rate": {"rate_factor": 1},
}


def measure(bench: Bench) -> None:
    runs = [
        {"part": _PART, "case": case, "without": without, "seed": seed}
        for seed, case, without in product(range(bench.seeds), _CASES, _WITHOUT)
        if bench.wants(case) or bench.wants(f"{case}: {without}")
    ]
    for case in {str(run["case"]) for run in runs}:
        fine_tuned(bench, case)
        _data(bench, case)
    bench.run(_run, runs)


def _data(bench: Bench, case: str) -> Path:
    """Write data whose test images are the validation images, of which half choose the model."""
    data, validation, _ = photographs(bench, case)
    if not (path := bench.work / f"{case}-ablation.npz").exists():
        with np.load(data) as ours, np.load(validation) as unseen:
            np.savez(path, x_train=ours["x_train"], y_train=ours["y_train"], **unseen)
    return path


def _run(bench: Bench, key: Record) -> Record:
    case, without, seed = key["case"], key["without"], key["seed"]
    flags = fine_tuned(bench, case) | {"dataset": _data(bench, case), "seed": seed}
    flags |= {"out": bench.work / f"{case}, without {without}, {seed}"}
    flags |= {"attack_images": _ATTACKED, "effort": "quick"}
    report, record = hardened(flags, replace(Ingredients(), **_WITHOUT[without]))
    audit = report.after or report.before  # Where nothing is better, the user keeps their model.
    return record | {"clean": Outcomes.of(audit.correct), "robust": Outcomes.of(audit.survived)}


def summarise(records: Records) -> None:
    groups, rows = records.grouped("case", "without", part=_PART), []
    for (case, without), runs in groups.items():
        row = {"case": case, "without": without, "seeds": len(runs)}
        for column in ("clean", "robust"):
            whole = None if without == _WHOLE else groups.get((case, _WHOLE))
            row[column] = f"{percent(runs, column):.1f}"
            row[f"{column} change"] = lead(runs, whole, column) if whole else ""
        row["coefficient"] = [chosen_coefficient(run) for run in runs]
        row["over the limit"] = sum(run["max_clean_drop"] == 1 for run in runs)
        rows.append(row | {"minutes": round(fmean(run["minutes"] for run in runs), 1)})
    if rows:
        print_table(rows)
