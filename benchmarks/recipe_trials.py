"""Tune the robust recipe and its rivals on validation images, each with the same number of trials.

With a new --out, it repeats the recorded trials. --trial runs others. Finished ones are kept.
"""

import argparse
from pathlib import Path

from torch import nn

import _records
from _candidates import Candidate
from _equal_time import EPS, add_data_options, fit, load, untrained
from gccs_adapters._guard import under_attack
from gccs_bench._audit._gradient import climb
from gccs_bench._audit._search import Search
from gccs_bench._audit._subject import Subject
from gccs_bench._data import Dataset, Split
from gccs_bench._trainer import VALIDATION_SHARE
from gccs_bench._training import correct

TRIALS = _records.RESULTS / "recipe-trials.jsonl"
_BUDGET, _SEED, _ATTACKED = 3, 1000, 4000


def short_attack(model: nn.Module, images: Split, eps: float) -> float:
    """The accuracy after five steps on the margin, then five towards each of two rivals."""
    with under_attack(model, 0) as guarded:
        subject = Subject(guarded, *images.tensors(), batch_size=128)
        search = Search(subject, eps, "linf", smaller=None)
        for rank in (None, 0, 1):
            rows = search.standing.nonzero().flatten()
            rivals = None if rank is None else subject.rivals[rows, rank]
            climb(search, rows, 5, rivals=rivals, start="random" if rank == 0 else "clean")
    return float(search.standing.float().mean())


def measure(data: Dataset, eps: float, trial: str) -> _records.Record:
    training, held = data.train.hold_out(VALIDATION_SHARE)
    candidate = Candidate.parse(trial)
    model = untrained(data, candidate, _SEED)
    model = fit(model, candidate, training, eps, _SEED, budget=_BUDGET, cost=candidate.cost)
    clean = float(correct(model, held).float().mean())
    attacked = short_attack(model, held.sample(_ATTACKED), eps)
    return {"clean": round(100 * clean, 2), "attacked": round(100 * attacked, 2)}


def ranked(dataset: str, path: Path = TRIALS) -> list[_records.Record]:
    """The most accurate under attack first."""
    trials = [record for record in _records.read(path) if record["dataset"] == dataset]
    return sorted(trials, key=lambda record: -record["attacked"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_options(parser)
    parser.add_argument("--trial", action="append", help="such as 'trades beta=3 steps=2'")
    parser.add_argument("--out", type=Path, default=TRIALS)
    options = parser.parse_args()

    for name in options.datasets:
        data = load(name, options)
        for trial in options.trial or [record["trial"] for record in ranked(name)]:
            key = {"dataset": name, "trial": trial}
            if not _records.has(options.out, key):
                _records.append(options.out, key | measure(data, EPS[name], trial))
        print(f"{name}: clean, attacked, trial")
        for record in ranked(name, options.out):
            print("{clean:5.1f} {attacked:5.1f}  {trial}".format(**record))


if __name__ == "__main__":
    main()
