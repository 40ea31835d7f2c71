"""What tuning may turn, and which values each of its stages tries."""

from dataclasses import dataclass, replace

from ..defenses import EPS_SETTING, GRID_SIZE, RATE_SETTING, Defense
from ..results import Tuning, TuningPlan
from ..training import Trainer

STAGES = ("decay", "rate", "setting", "eps")
DEFAULT_STAGES = STAGES[:3]
# In the order in which they are tried. A row spends here any stage whose knob it lacks.
_RATE_FACTORS = (*RATE_SETTING.grid, 0.25, 1.5, 8, 0.75, 3, 6)


@dataclass(frozen=True)
class Knobs:
    setting: float | None
    weight_decay: float
    learning_rate: float
    eps_factor: float | None = None

    def on(self, row: Defense) -> Defense:
        row = replace(row, weight_decay=self.weight_decay, learning_rate=self.learning_rate)
        row = row if self.eps_factor is None else row.at_eps(self.eps_factor)
        return row if self.setting is None else row.with_setting(self.setting)

    @classmethod
    def of(cls, tuning: Tuning) -> "Knobs":
        return cls(tuning.pick, tuning.weight_decay, tuning.learning_rate, tuning.eps_factor)


def picked(row: Defense, tuning: dict[str, Tuning]) -> Defense:
    return Knobs.of(tuning[row.name]).on(row) if row.name in tuning else row


def needs_tuning(row: Defense) -> bool:
    """A row whose decay and setting are both given is taken as it is."""
    return bool(row.open_setting or row.grid) or not _has_own_decay(row)


def _has_own_decay(row: Defense) -> bool:
    return row.weight_decay is not None or row.decay_factor is not None


class Search:
    """One row's trials: each stage turns one knob, from the best trial so far."""

    def __init__(self, row: Defense, trainer: Trainer, plan: TuningPlan) -> None:
        self.plan, self.schedule = plan, trainer.schedule(row)
        self.tried: list[Knobs] = []
        eps = row.open_eps if "eps" in plan.stages else None
        # The eps stage takes over PGD-AT's setting, which leaves the objective's open.
        self.row = row if eps is None else row.at_eps(eps)
        # A row's own grid is for its last knob: the setting, else the eps, else the rate.
        last = "setting" if self.row.open_setting else "rate" if eps is None else "eps"
        setting = self.row.open_setting
        self.grids = {"rate": RATE_SETTING.grid, "eps": EPS_SETTING.grid if eps else ()}
        self.grids["setting"] = setting.grid if setting else ()
        usual = {"rate": 1, "eps": eps, "setting": setting.default if setting else None}
        if row.grid:
            self.grids[last] = tuple(row.grid)
            usual[last] = usual[last] if usual[last] in row.grid else sorted(row.grid)[1]
        rate = self._rate(usual["rate"] or 1)
        self.best = Knobs(usual["setting"], self.schedule.weight_decay, rate, usual["eps"])

    def add(self, stage: str) -> None:
        if stage == "decay":
            factors = (1,) if _has_own_decay(self.row) else self.plan.decay_factors
            decay = self.schedule.weight_decay
            new = [replace(self.best, weight_decay=decay * factor) for factor in factors]
        elif stage == "setting" and self.grids[stage]:
            new = [replace(self.best, setting=value) for value in self.grids[stage]]
        elif stage == "eps" and self.grids[stage]:
            new = [replace(self.best, eps_factor=value) for value in self.grids[stage]]
        else:
            known = {knobs.learning_rate for knobs in (self.best, *self.tried)}
            rates = dict.fromkeys(map(self._rate, (*self.grids["rate"], *_RATE_FACTORS)))
            untried = [rate for rate in rates if rate not in known][: GRID_SIZE - 1]
            new = [self.best, *(replace(self.best, learning_rate=rate) for rate in untried)]
        self.tried = list(dict.fromkeys([*self.tried, *new]))

    def _rate(self, factor: float) -> float:
        return self.row.learning_rate or self.schedule.learning_rate * factor
