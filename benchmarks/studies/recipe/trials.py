"""Tune the robust recipe and its rivals on validation images, each with the same number of trials.

With a new --out, it repeats the recorded trials. --trial runs others. Finished ones are kept.
"""

from torch import nn

from gccs_adapters.guard import under_attack
from gccs_bench.auditing import Course, ModelUnderAttack, Search, ascend_margin
from gccs_bench.data import Dataset, Split
from gccs_bench.training import VALIDATION_SHARE, correct
from gccs_plugin.common.norms import Linf

from ..records import RESULTS, Record, Records, print_table, study_parser
from ..sources import EPS, add_data_options, load
from .candidates import Candidate
from .equal_time import fit, untrained

TRIALS = Records(RESULTS / "recipe-trials.jsonl")
_BUDGET, _SEED, _ATTACKED = 3, 1000, 4000


def short_attack(model: nn.Module, images: Split, eps: float) -> float:
    """The accuracy after five steps on the margin, then five towards each of two rivals."""
    with under_attack(model, 0) as guarded:
        victim = ModelUnderAttack(guarded, *images.tensors(), batch_size=128)
        search = Search(victim, eps, Linf(), smaller=None)
        for rank in (None, 0, 1):
            rows = search.standing.nonzero().flatten()
            rivals = None if rank is None else victim.rivals[rows, rank]
            ascend_margin(
                search, rows, Course(5), rivals=rivals, start="random" if rank == 0 else "clean"
            )
    return float(search.standing.float().mean())


def measure(data: Dataset, eps: float, trial: str) -> Record:
    training, held = data.train.hold_out(VALIDATION_SHARE)
    candidate = Candidate.parse(trial)
    model = untrained(data, candidate, _SEED)
    model = fit(model, candidate, training, eps, _SEED, budget=_BUDGET, cost=candidate.cost)
    clean = float(correct(model, held).float().mean())
    attacked = short_attack(model, held.sample(_ATTACKED), eps)
    return {"clean": round(100 * clean, 2), "attacked": round(100 * attacked, 2)}


def ranked(dataset: str, records: Records = TRIALS) -> list[Record]:
    """The most accurate under attack first."""
    return sorted(records.read(dataset=dataset), key=lambda record: -record["attacked"])


def main() -> None:
    parser = study_parser(__doc__, "recipe-trials")
    add_data_options(parser)
    parser.add_argument("--trial", action="append", help="such as 'trades beta=3 steps=2'")
    options = parser.parse_args()

    for name in options.datasets:
        data = load(name, options)
        for trial in options.trial or [record["trial"] for record in ranked(name)]:
            key = {"dataset": name, "trial": trial}
            options.records.once(key, measure, data, EPS[name], trial)
        shown = ("dataset", "clean", "attacked", "trial")
        print_table({key: row[key] for key in shown} for row in ranked(name, options.records))


if __name__ == "__main__":
    main()
