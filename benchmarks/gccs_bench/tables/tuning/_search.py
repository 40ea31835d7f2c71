"""Which hyperparameters each stage of tuning tries."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from ...defenses import EPS_SETTING, GRID_SIZE, RATE_SETTING, Defense
from ...experiment import TuningPlan
from ...training import Trainer
from .._records import Hyperparameters, Trial, Tuning

SHARED = "shared"
# A stage with nothing else to vary tries these factors on the learning rate, in this order.
_RATE_FACTORS = (*RATE_SETTING.grid, 0.25, 1.5, 8, 0.75, 3, 6)
# These scale the learning rate and the weight decay. The likeliest to add robustness come first.
_NEIGHBOURS = ((2, 1), (1, 2), (0.5, 2), (2, 0.5), (0.5, 1), (1, 0.5))
_FAR_NEIGHBOURS = tuple((factor, 1) for factor in (1.4, 0.7, 2.8, 0.35, 1.2, 0.85, 1.7, 0.6))
_SMALL_GAP = 0.05  # Rows whose robust accuracies are this close are about equally relevant.


def with_hyperparameters(row: Defense, values: Hyperparameters) -> Defense:
    row = replace(row, weight_decay=values.weight_decay, learning_rate=values.learning_rate)
    row = row if values.eps_factor is None else row.at_eps(values.eps_factor)
    return row if values.setting is None else row.with_setting(values.setting)


def as_tuned(row: Defense, tuning: Mapping[str, Tuning]) -> Defense:
    if row.name not in tuning:
        return row
    return with_hyperparameters(row, tuning[row.name].hyperparameters)


def shared_rounds(plan: TuningPlan) -> int:
    """Return the number of shared trials, which is a third of the other stages' trials."""
    stages = (stage for stage in plan.tune if stage != SHARED)
    trials = sum(len(plan.decay_factors) if stage == "decay" else GRID_SIZE - 1 for stage in stages)
    return max(1, trials // 3)


def needs_tuning(row: Defense) -> bool:
    """Tell whether a row leaves its setting or its weight decay open."""
    return bool(row.open_setting or row.grid) or not _has_own_decay(row)


def _has_own_decay(row: Defense) -> bool:
    return row.weight_decay is not None or row.decay_factor is not None


class RowSearch:
    """One row's trials: each stage varies one thing, from the best trial so far."""

    def __init__(self, row: Defense, trainer: Trainer, plan: TuningPlan) -> None:
        self.name, self.plan, self.schedule = row.name, plan, trainer.schedule(row)
        self.tried: list[Hyperparameters] = []
        eps = row.open_eps if "eps" in plan.tune else None
        # The eps stage takes over PGD-AT's setting, which leaves the objective's open.
        self.row = row if eps is None else row.at_eps(eps)
        # A row's own grid is for the last thing tuned: the setting, else the eps, else the rate.
        last = "setting" if self.row.open_setting else "rate" if eps is None else "eps"
        setting = self.row.open_setting
        self.grids = {"rate": RATE_SETTING.grid, "eps": EPS_SETTING.grid if eps else ()}
        self.grids["setting"] = setting.grid if setting else ()
        usual = {"rate": 1, "eps": eps, "setting": setting.default if setting else None}
        if row.grid:
            self.grids[last] = tuple(row.grid)
            usual[last] = usual[last] if usual[last] in row.grid else sorted(row.grid)[1]
        rate = self._rate(usual["rate"] or 1)
        self.best = Hyperparameters(
            usual["setting"], self.schedule.weight_decay, rate, usual["eps"]
        )

    def add(self, stage: str) -> None:
        """Add the trials of one stage."""
        if stage == "decay":
            factors = (1,) if _has_own_decay(self.row) else self.plan.decay_factors
            decay = self.schedule.weight_decay
            new = [replace(self.best, weight_decay=decay * factor) for factor in factors]
        elif stage == "setting" and self.grids[stage]:
            new = [replace(self.best, setting=value) for value in self.grids[stage]]
        elif stage == "eps" and self.grids[stage]:
            new = [replace(self.best, eps_factor=value) for value in self.grids[stage]]
        else:
            known = {trial.learning_rate for trial in (self.best, *self.tried)}
            rates = dict.fromkeys(map(self._rate, (*self.grids["rate"], *_RATE_FACTORS)))
            untried = [rate for rate in rates if rate not in known][: GRID_SIZE - 1]
            new = [self.best, *(replace(self.best, learning_rate=rate) for rate in untried)]
        self.tried = list(dict.fromkeys([*self.tried, *new]))

    def add_shared(self, selected: Mapping[str, Trial], *, is_late: bool) -> None:
        """Add one trial at the learning rate and weight decay that another row has `selected`.

        Once it has tried them all, a row explores around its own. In the late rounds all rows
        explore the same places, so that none ends where the others have never been.
        """
        in_order = [selected[name].hyperparameters for name in sorted(selected)]
        centres = [*in_order, self.best] if is_late else [self.best]
        offers = chain(
            self._by_relevance(selected),
            self._around(centres, _NEIGHBOURS),
            self._around([self.best], _FAR_NEIGHBOURS),
        )
        known = dict.fromkeys([*self.tried, self.best])
        untried = (new for offer in offers if (new := self._at(*offer)) not in known)
        self.tried = list(dict.fromkeys([*known, next(untried, self.best)]))

    def _by_relevance(self, selected: Mapping[str, Trial]) -> list[tuple[float, float]]:
        """Rank the other rows' learning rates and weight decays for this row to try.

        First come those that many rows selected, and those of rows with a similar robust accuracy.
        """
        own = (selected[self.name].worst_case or 0) if self.name in selected else 0
        relevance: dict[tuple[float, float], float] = {}
        for name, trial in sorted(selected.items()):
            if name != self.name and not trial.collapsed:
                gap, offer = abs((trial.worst_case or 0) - own), trial.hyperparameters.optimizer
                relevance[offer] = relevance.get(offer, 0) + 1 / (_SMALL_GAP + gap)
        return sorted(relevance, key=relevance.__getitem__, reverse=True)

    def _around(
        self, centres: list[Hyperparameters], steps: Iterable[tuple[float, float]]
    ) -> Iterator[tuple[float, float]]:
        decays = [self.schedule.weight_decay * factor for factor in self.plan.decay_factors]
        for on_rate, on_decay in steps:
            for rate, decay in (centre.optimizer for centre in centres):
                if on_decay == 1 or min(decays) <= decay * on_decay <= max(decays):
                    yield rate * on_rate, decay * on_decay

    def _at(self, rate: float, decay: float) -> Hyperparameters:
        """Return the best trial with these two values, unless the user fixed one for this row."""
        decay = self.best.weight_decay if _has_own_decay(self.row) else decay
        return replace(self.best, learning_rate=self.row.learning_rate or rate, weight_decay=decay)

    def _rate(self, factor: float) -> float:
        return self.row.learning_rate or self.schedule.learning_rate * factor
