"""The robust recipe against its rivals on test images, at equal training time.

Each method has the settings of its best trial in trials.py. The script first times them,
which needs an idle machine. Finished runs are kept in --out, and the summary covers all of them.
"""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

import torch

from gccs_adapters.attacks import Threat, perturb
from gccs_bench import audit
from gccs_bench.attacks import AutoAttack
from gccs_bench.data import Dataset
from gccs_bench.defenses import BASELINE, PARTS, Loss
from gccs_bench.results import Outcomes
from gccs_bench.training import correct
from gccs_plugin import GCCSLoss, robust_loss
from gccs_plugin.common.norms import Linf

from ..records import Record, study_parser
from ..sources import EPS, add_data_options, load
from .candidates import Candidate
from .equal_time import fit, untrained
from .report import BUDGET, RECIPE, SLOW_PGD_AT, SLOW_RECIPE, plot, summarise
from .trials import ranked

_ATTACKED, _CONFIRMED = 2000, 200
_TIMING_ROUNDS, _TIMING_IMAGES = 7, 768
_ON_CROSS_ENTROPY = "The recipe on cross-entropy"
_CLOSEST = (RECIPE, "PGD-AT", SLOW_PGD_AT, _ON_CROSS_ENTROPY)


class Shipped(Candidate):
    """The best variant, through the function that users call."""

    def loss(self, eps: float) -> Loss:
        criterion, radius = GCCSLoss(), eps * self.radius
        return lambda model, x, y: robust_loss(
            model, criterion, x, y, eps=radius, steps=self.steps, wall_weight=self.wall
        )


@dataclass(frozen=True)
class Run:
    method: str
    budget: float
    seed: int


def methods(dataset: str) -> dict[str, Candidate]:
    trials = [Candidate.parse(record["trial"]) for record in ranked(dataset)]

    def best(family: str, least_steps: int = 1) -> Candidate:
        return next(t for t in trials if t.family == family and t.steps >= least_steps)

    plain = Candidate(BASELINE, batch=64, rate=2e-3)
    regularisers = ("input-gradient", "jacobian", "cross-lipschitz")
    recipe, slow = Shipped(**asdict(best("recipe"))), best("pgd-at", least_steps=2)
    return {
        RECIPE: recipe,
        "PGD-AT": best("pgd-at"),
        "TRADES": best("trades"),
        SLOW_PGD_AT: slow,
        SLOW_RECIPE: replace(recipe, steps=slow.steps, ramp=slow.ramp),  # Untuned.
        "N-FGSM": best("single-step"),
        _ON_CROSS_ENTROPY: replace(best("recipe"), fit="ce", own_axis=0),
        **{PARTS[name].title: best(name) for name in regularisers},
        PARTS[BASELINE].title: replace(plain, small_head=False),
        **{PARTS[name].title: replace(plain, family=name) for name in ("gccs", "mmc")},
    }


def runs(dataset: str, seeds: int) -> list[Run]:
    """Only adversarial training is close enough to need every seed."""
    leading = [RECIPE, "PGD-AT", "TRADES", SLOW_PGD_AT, SLOW_RECIPE]
    close = [*leading, "N-FGSM"]
    rest = [name for name in methods(dataset) if name not in close]
    contenders = [(name, BUDGET) for name in close] + [(RECIPE, BUDGET / 2)]
    others = [(name, BUDGET) for name in rest] + [("PGD-AT", BUDGET / 2)]
    # A short budget favours cheap attacks, and can end before one-step training collapses.
    longer = [Run(name, 4 * BUDGET, 0) for name in leading]
    return [
        Run(name, budget, seed)
        for seed in range(seeds)
        for name, budget in contenders + others * (seed == 0)
    ] + longer


def time_methods(dataset: str, data: Dataset) -> Record:
    """An epoch's time over cross-entropy's. The methods take turns, so drift hits all alike."""
    candidates, images = methods(dataset), data.train.sample(_TIMING_IMAGES)
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(_TIMING_ROUNDS):
        for name, candidate in candidates.items():
            model = untrained(data, candidate, 0)
            start = time.perf_counter()
            fit(model, replace(candidate, warm=0), images, EPS[dataset], 0, budget=1, cost=1)
            seconds[name].append(time.perf_counter() - start)
    unit = median(seconds[PARTS[BASELINE].title])
    return {"costs": {name: round(median(times) / unit, 2) for name, times in seconds.items()}}


def measure(dataset: str, data: Dataset, run: Run, cost: float) -> Record:
    candidate, eps = methods(dataset)[run.method], EPS[dataset]
    model = untrained(data, candidate, run.seed)
    model = fit(model, candidate, data.train, eps, run.seed, budget=run.budget, cost=cost)
    x, y = data.test.sample(_ATTACKED).tensors()
    report = audit(model, x, y, eps=eps)
    right = correct(model, data.test)
    by_class = [right[data.test.labels == label].float().mean() for label in y.unique()]
    record = {
        "epochs": round(run.budget / cost, 2),
        "warnings": report.warnings,
        "by_class": [round(100 * float(accuracy), 1) for accuracy in by_class],
        "clean": Outcomes.of(right),
        "worst_case": Outcomes.of(report.survived),
    }
    if run.method in (RECIPE, "PGD-AT", "TRADES") and (run.budget, run.seed) == (BUDGET, 0):
        rows = torch.arange(0, len(x), len(x) // _CONFIRMED)
        attacked = perturb(
            AutoAttack(), model, x[rows], y[rows], Threat(Linf(), eps), seed=run.seed
        )
        with torch.no_grad():
            standing = (model(attacked).argmax(dim=1) == y[rows]) & report.correct[rows]
        record |= {"autoattack": Outcomes.of(standing), "audit": Outcomes.of(report.survived[rows])}
    return record


def main() -> None:
    parser = study_parser(__doc__, "recipe")
    add_data_options(parser)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--all", action="store_true", help="every rival, and other training times")
    parser.add_argument("--plot", type=Path, help="a .png, .pdf or .svg file to draw the plot in")
    options = parser.parse_args()

    for name in options.datasets:
        data, timing = load(name, options), {"dataset": name, "kind": "costs"}
        costs = options.records.once(timing, time_methods, name, data)["costs"]
        # The same attack steps, plus what the recipe's loss adds to one-step training.
        costs[SLOW_RECIPE] = costs[SLOW_PGD_AT] + costs[RECIPE] - costs["PGD-AT"]
        for run in runs(name, options.seeds):
            if options.all or (run.method in _CLOSEST and run.budget == BUDGET):
                key = {"dataset": name, "kind": "run", **asdict(run)}
                options.records.once(key, measure, name, data, run, costs[run.method])
    summarise(options.records)
    if options.plot:
        plot(options.records, options.plot)


if __name__ == "__main__":
    main()
