"""Choosing each defense's hyperparameters on validation images. docs/table.md has the method.

The folder `shipped` holds finished searches, which a table with the same settings reuses. Each is
the results.json of a `--tune-only` run, and `studies/store_picks.py` renews them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from torch import Tensor, nn

from gccs_plugin import GCCSClassifier
from gccs_plugin._support.networks import load_weights

from ..auditing.api import audit_as_it_is
from ..auditing.attacks.schedule import EFFORTS
from ..auditing.warnings import TABLE_ADVICE
from ..data.feed import outputs
from ..defenses.defense import BASELINE, RATE_SETTING, Defense
from ..defenses.parts import EPS_SETTING, GRID_SIZE
from ..measures import WarningRecord
from ..options.sections import TuningPlan
from ..rendering.progress import note, tick
from ..storage.work import Work
from ..training.history import accuracy, collapse
from ..training.trainer import VALIDATION_SHARE, Trainer
from ..workers import Task
from .records import Hyperparameters, TableProtocol, Trial, Tuning
from .results_file import RESULTS_RECORD

SHARED = "shared"  # In this stage, defenses try one another's learning rate and weight decay.
# A stage with nothing else to vary tries these factors on the learning rate, in this order.
_RATE_FACTORS = (*RATE_SETTING.grid, 0.25, 1.5, 8, 0.75, 3, 6)
# These scale the learning rate and the weight decay. The likeliest to add robustness come first.
_NEIGHBOURS = ((2, 1), (1, 2), (0.5, 2), (2, 0.5), (0.5, 1), (1, 0.5))
# These scale only the learning rate, once all the neighbours above have been tried.
_FAR_NEIGHBOURS = tuple((factor, 1) for factor in (1.4, 0.7, 2.8, 0.35, 1.2, 0.85, 1.7, 0.6))
_SMALL_GAP = 0.05  # Defenses whose robust accuracies are this close are about equally relevant.


def with_hyperparameters(row: Defense, values: Hyperparameters) -> Defense:
    """Return the defense with these hyperparameters."""
    row = replace(row, weight_decay=values.weight_decay, learning_rate=values.learning_rate)
    row = row if values.eps_factor is None else row.at_eps(values.eps_factor)
    return row if values.setting is None else row.with_setting(values.setting)


def as_tuned(row: Defense, tuning: Mapping[str, Tuning]) -> Defense:
    """Return the defense with its selected hyperparameters, or unchanged if it was not tuned."""
    if row.name not in tuning:
        return row
    return with_hyperparameters(row, tuning[row.name].hyperparameters)


def shared_rounds(plan: TuningPlan) -> int:
    """Return the number of shared trials, which is a third of the other stages' trials."""
    stages = (stage for stage in plan.tune if stage != SHARED)
    trials = sum(len(plan.decay_factors) if stage == "decay" else GRID_SIZE - 1 for stage in stages)
    return max(1, trials // 3)


def needs_tuning(row: Defense) -> bool:
    """Tell whether a defense leaves its own hyperparameter or its weight decay to be tuned."""
    return bool(row.open_setting or row.grid) or not _has_own_decay(row)


def _has_own_decay(row: Defense) -> bool:
    return row.weight_decay is not None or row.decay_factor is not None


class RowSearch:
    """Plans one defense's trials. Each stage varies one value, from the best trial so far."""

    def __init__(self, row: Defense, trainer: Trainer, plan: TuningPlan) -> None:
        self.name, self.plan, self.schedule = row.name, plan, trainer.schedule(row)
        self.tried: list[Hyperparameters] = []
        eps = row.open_eps if "eps" in plan.tune else None
        # The eps stage takes over PGD-AT's setting, which leaves the objective's open.
        self.row = row if eps is None else row.at_eps(eps)
        # A user's grid applies to the defense's own hyperparameter if that is open, and otherwise
        # to the training eps or, failing that, to the learning rate.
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
        """Add a trial at the learning rate and weight decay that another defense `selected`.

        Once it has tried them all, a defense explores around its own. In the late rounds all
        defenses explore the same values, so that none selects values that the others never tried.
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
        """Rank the other defenses' learning rates and weight decays for this one to try.

        Values rank higher if many defenses selected them, or ones with a similar robust accuracy.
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
        """Yield each centre's learning rate and weight decay, scaled by each step.

        A scaled weight decay must stay within the range of `--decay-factors`.
        """
        decays = [self.schedule.weight_decay * factor for factor in self.plan.decay_factors]
        for on_rate, on_decay in steps:
            for rate, decay in (centre.optimizer for centre in centres):
                if on_decay == 1 or min(decays) <= decay * on_decay <= max(decays):
                    yield rate * on_rate, decay * on_decay

    def _at(self, rate: float, decay: float) -> Hyperparameters:
        """Return the best trial with these two values, unless the user fixed one of them."""
        decay = self.best.weight_decay if _has_own_decay(self.row) else decay
        return replace(self.best, learning_rate=self.row.learning_rate or rate, weight_decay=decay)

    def _rate(self, factor: float) -> float:
        return self.row.learning_rate or self.schedule.learning_rate * factor


# The floor is the minimum clean accuracy of a selected trial. It lies this far below the best clean
# accuracy of the least accurate defense. Without a floor, a weight decay so strong that the network
# forgets whole classes can win.
CLEAN_TOLERANCE = 0.05
# Above the floor, robust accuracy decides. This weight on clean accuracy keeps noise in the robust
# accuracy from costing much of it.
CLEAN_WEIGHT = 0.25


def clean_floor(rows: Iterable[Sequence[Trial]]) -> float:
    """Return the minimum clean accuracy of a selected trial, which every defense can reach.

    A defense whose every trial collapsed is left out.
    """
    sound = ([trial.clean for trial in trials if not trial.collapsed] for trials in rows)
    best = min((max(accuracies) for accuracies in sound if accuracies), default=0)
    return round(max(0, best - CLEAN_TOLERANCE), 4)


def select(
    rows: Mapping[str, Sequence[Trial]], floor: float, settled: Iterable[Trial] = ()
) -> dict[str, Trial]:
    """Return each defense's best trial. `settled` has the selected trials of the other defenses.

    The minimum clean accuracy, `floor`, must not favour one defense. At the same learning rate and
    weight decay, one may be just above it and another just below. A defense may therefore go a
    little below it at the values that a more robust defense selected.
    """
    first = {name: _best_above(floor, trials) for name, trials in rows.items()}
    everyone = [*first.values(), *settled]
    return {
        name: max([own, *_following(own, rows[name], everyone, floor)], key=_score)
        for name, own in first.items()
    }


def _best_above(floor: float, trials: Sequence[Trial]) -> Trial:
    sound = [trial for trial in trials if not trial.collapsed] or trials
    least = min(floor, max(trial.clean for trial in sound))
    return max((trial for trial in sound if trial.clean >= least), key=_score)


def _following(
    own: Trial, trials: Sequence[Trial], selected: Iterable[Trial], floor: float
) -> list[Trial]:
    """Return the trials at a more robust defense's learning rate and weight decay.

    Their clean accuracy may be up to `CLEAN_TOLERANCE` below the floor.
    """
    leaders = (leader for leader in selected if (leader.worst_case or 0) > (own.worst_case or 0))
    theirs = {
        Hyperparameters(own.setting, leader.weight_decay, leader.learning_rate, own.eps_factor)
        for leader in leaders
    }
    near = (trial for trial in trials if trial.clean >= floor - CLEAN_TOLERANCE)
    return [trial for trial in near if trial.hyperparameters in theirs and not trial.collapsed]


def _score(trial: Trial) -> float:
    return (trial.worst_case or 0) + CLEAN_WEIGHT * trial.clean


SHIPPED_FOLDER = Path(__file__).with_name("shipped")


def shipped_searches(
    protocol: TableProtocol, rows: Sequence[Defense], baseline: Defense
) -> list[dict[str, Tuning]]:
    """Return these defenses' part of each shipped search with this table's settings.

    The smallest search comes first.
    """
    if protocol.settings.tuning != "stored":
        return []
    searches = []
    shipped = [RESULTS_RECORD.read(path) for path in SHIPPED_FOLDER.glob("*.json")]
    for results in sorted(shipped, key=lambda record: len(record.tuning)):
        if _trial_settings(results.protocol) != _trial_settings(protocol):
            continue
        usable = {
            row.name
            for row in (baseline, *rows)
            if row.name in results.tuning and not row.options and results.has_same_loss(row)
        }
        kept = (row for row in rows if not row.fine_tuned or baseline.name in usable)
        searches.append({row.name: results.tuning[row.name] for row in kept if row.name in usable})
    return searches


def _trial_settings(protocol: TableProtocol) -> dict[str, object]:
    return protocol.training_key() | protocol.tuning_key() | {"tuning": "stored"}


_SEED = 1000  # Trials must not share a seed with the runs that are reported.
_MOST_FOLDS = 4  # A trial then trains on at least three quarters of the images.


def usual_repeats(plan: TuningPlan, images: int) -> int:
    """Return how many disjoint splits it takes to score a trial on `validation_images`."""
    return min(_MOST_FOLDS, math.ceil(plan.validation_images * _MOST_FOLDS / images))


def validation_share(plan: TuningPlan, images: int) -> float:
    """Return the fraction of the training images that each repeat of a trial holds out."""
    wanted = max(plan.validation_images / (images * plan.trial_repeats), VALIDATION_SHARE)
    return min(wanted, 1 / max(_MOST_FOLDS, plan.trial_repeats))


@dataclass(frozen=True)
class Attempt:
    """One repeat of a trial."""

    row: Defense
    hyperparameters: Hyperparameters
    repeat: int
    start: "Attempt | None" = None  # The baseline's attempt that a fine-tuned one starts from.

    @property
    def defense(self) -> Defense:
        return with_hyperparameters(self.row, self.hyperparameters)

    @property
    def key(self) -> list[object]:
        start = self.start and self.start.key
        return [self.row.identity, self.hyperparameters, self.repeat, start]


class TrialRunner:
    """Trains and scores trials, and stores each result so that a search can resume."""

    def __init__(self, trainer: Trainer, protocol: TableProtocol, work: Work) -> None:
        self.trainer, self.protocol, self.settings = trainer, protocol, protocol.settings
        self.work = work.under(
            "trial", protocol.training_key(), protocol.tuning_key(), protocol.trial_effort
        )
        share = validation_share(self.settings, len(trainer.drawn(_SEED)))
        self.splits = [
            trainer.with_validation(_SEED + repeat, repeat, share)
            for repeat in range(self.settings.trial_repeats)
        ]

    def scored(self, attempt: Attempt) -> Trial:
        """Return an attempt's accuracies, from the work store if it has been measured."""
        work = self.work.under(attempt.key)
        trial = work.once(Trial, lambda: self._measure(attempt))
        work.under("epochs").discard()
        return trial

    def prepare(self, start: Attempt) -> None:
        """Train a baseline for the trials that start from it. A process cannot return a model."""
        self.trained(start)

    def trained(self, attempt: Attempt) -> tuple[GCCSClassifier, bool]:
        """Return a trial's model, and whether it diverged.

        The baseline's weights are stored, since the fine-tuned defenses start from them.
        """
        work, seed = self.work.under(attempt.key), _SEED + attempt.repeat
        kept = work.under("weights")
        if (weights := kept.tensors()) is not None:
            model = self.trainer.untrained(attempt.defense, seed)
            load_weights(model, weights)
            return self.trainer.for_attacks(model), bool(kept.record(bool))
        images, validation = self.splits[attempt.repeat]
        model, outcome = self.trainer.fit(
            attempt.defense,
            seed,
            start=self.trained(attempt.start)[0] if attempt.start else None,
            images=images,
            validation=validation,
            epochs=self._epochs(attempt.row, len(images)),
            work=work.under("epochs"),
        )
        if attempt.row.name == BASELINE:
            kept.write(model.state_dict(), outcome.diverged)
        return model, outcome.diverged

    def _epochs(self, row: Defense, images: int) -> float:
        """Return the epochs in which a trial takes as many steps as the real run.

        A weight decay acts differently over fewer steps, and no rescaling makes up for that.
        """
        schedule = self.trainer.schedule(row)
        run_steps = schedule.steps_per_epoch(self.protocol.data.train_images)
        trial_steps = schedule.steps_per_epoch(images)
        return max(1, round(schedule.epochs * run_steps * self.settings.trial_length)) / trial_steps

    def _measure(self, attempt: Attempt) -> Trial:
        (model, diverged), settings = self.trained(attempt), self.settings
        images = self.splits[attempt.repeat][1].sample(settings.validation_images)
        z, labels = outputs(model, images), images.labels
        clean = round(accuracy(z.argmax(dim=1) == labels, labels, balanced=settings.balanced), 4)
        unattacked = None if settings.tune_for_clean else 0.0
        trial = Trial(**vars(attempt.hyperparameters), clean=clean, worst_case=unattacked)
        verdict = f"clean {clean:.1%}"
        if collapsed := collapse(z, labels, diverged=diverged):
            trial, verdict = replace(trial, collapsed=collapsed), "collapsed"
        elif not settings.tune_for_clean:
            with model.register_forward_pre_hook(tick):
                survived, warnings = self._attacked(model, *images.tensors())
            robust = accuracy(survived, labels, balanced=settings.balanced)
            trial = replace(trial, worst_case=round(robust, 4), warnings=warnings)
            verdict += f", robust {robust:.1%}"
        if settings.trial_repeats > 1:
            verdict += f" (split {attempt.repeat + 1})"
        note(f"Tuning {attempt.row.name}, {self.trainer.settings_text(attempt.defense)}: {verdict}")
        return trial

    def _attacked(
        self, model: nn.Module, x: Tensor, y: Tensor
    ) -> tuple[Tensor, list[WarningRecord]]:
        """Audit a trial. After a warning, the robust images are audited again with more effort."""
        eps, norm, efforts = self.settings.training_eps, self.settings.norm, list(EFFORTS)
        effort = self.protocol.trial_effort
        report = audit_as_it_is(model, x, y, eps=eps, norm=norm, effort=effort, advice=TABLE_ADVICE)
        survived = report.survived.clone()
        if report.warnings and survived.any():
            harder = efforts[min(efforts.index(effort) + 1, len(efforts) - 1)]
            robust = report.survived
            again = audit_as_it_is(
                model, x[robust], y[robust], eps=eps, norm=norm, effort=harder, seed=1
            )
            survived[robust] = again.survived
        return survived, report.warnings


# Trials that need not run again, by their defense's name and their hyperparameters.
Known = dict[tuple[str, Hyperparameters], Trial]


@dataclass
class Tuner:
    """Tunes defenses together. The order in which they were added to a folder has no effect."""

    runner: TrialRunner
    baseline: Defense  # The fine-tuned defenses start from this one.
    forks: Callable[[int], int]  # It gives the number of processes for a number of runs.
    earlier: Sequence[Mapping[str, Tuning]] = ()  # These searches had the same settings.

    def tune(
        self, rows: Sequence[Defense], stored: Mapping[str, Tuning], *, may_be_shipped: bool
    ) -> dict[str, Tuning]:
        """Return each defense's search. Fine-tuned ones are tuned after their baseline."""
        protocol = self.runner.protocol
        shipped = shipped_searches(protocol, rows, self.baseline) if may_be_shipped else []
        if whole := next((search for search in shipped if len(search) == len(rows)), None):
            return whole
        self.earlier = [*shipped, stored]
        tuning = self._search([row for row in rows if not row.fine_tuned], {})
        return tuning | self._search([row for row in rows if row.fine_tuned], tuning)

    def _search(self, rows: list[Defense], settled: Mapping[str, Tuning]) -> dict[str, Tuning]:
        """Run every stage for these defenses. `settled` has the searches that are finished."""
        if not rows:
            return {}
        searches = {row: RowSearch(row, self.runner.trainer, self.runner.settings) for row in rows}
        known = self._known(settled, fine_tuned=rows[0].fine_tuned)
        others = {name: search.selected for name, search in settled.items()}
        selected: dict[str, Trial] = {}
        for stage, is_late in self._steps():
            for search in searches.values():
                if stage == SHARED:
                    search.add_shared(others | selected, is_late=is_late)
                else:
                    search.add(stage)
            self._run_new_trials(searches, known, settled)
            trials = {
                row.name: [known[row.name, values] for values in search.tried]
                for row, search in searches.items()
            }
            floor = clean_floor([search.trials for search in settled.values()] or trials.values())
            selected = select(trials, floor, others.values())
            for row, search in searches.items():
                search.best = selected[row.name].hyperparameters
        return {row.name: _record(row, selected[row.name], trials[row.name], floor) for row in rows}

    def _steps(self) -> Iterator[tuple[str, bool]]:
        """Yield each stage, and whether it is a late round of the shared one.

        The shared stage has rounds of one trial, so that each sees what the last one found.
        """
        for stage in self.runner.settings.tune:
            rounds = shared_rounds(self.runner.settings) if stage == SHARED else 1
            yield from ((stage, number >= rounds / 2) for number in range(rounds))

    def _known(self, settled: Mapping[str, Tuning], *, fine_tuned: bool) -> Known:
        """Return the trials of earlier searches that need not run again."""
        known: Known = {}
        for search in self.earlier:
            if not fine_tuned or self._start(search) == self._start(settled):
                for name, tuning in search.items():
                    known |= {(name, trial.hyperparameters): trial for trial in tuning.trials}
        return known

    def _start(self, tuning: Mapping[str, Tuning]) -> Hyperparameters:
        schedule = self.runner.trainer.schedule(as_tuned(self.baseline, tuning))
        return Hyperparameters(None, schedule.weight_decay, schedule.learning_rate)

    def _run_new_trials(
        self, searches: Mapping[Defense, RowSearch], known: Known, settled: Mapping[str, Tuning]
    ) -> None:
        repeats = range(self.runner.settings.trial_repeats)
        starts = [Attempt(self.baseline, self._start(settled), repeat) for repeat in repeats]
        new = {
            (row.name, values): [
                Attempt(row, values, repeat, starts[repeat] if row.fine_tuned else None)
                for repeat in repeats
            ]
            for row, search in searches.items()
            for values in search.tried
            if (row.name, values) not in known
        }
        attempts = [attempt for trial in new.values() for attempt in trial]
        forks = self.forks(len(searches) * GRID_SIZE)
        if any(attempt.start for attempt in attempts):
            self._run_each([partial(self.runner.prepare, start) for start in starts], forks)
        self._run_each([partial(self.runner.scored, attempt) for attempt in attempts], forks)
        for key, trial in new.items():
            known[key] = Trial.pooled(list(map(self.runner.scored, trial)))

    def _run_each(self, tasks: Sequence[Task], forks: int) -> None:
        for _ in self.runner.work.workers.run_each(tasks, "Tuning", forks):
            pass


def _record(row: Defense, best: Trial, trials: list[Trial], floor: float) -> Tuning:
    return Tuning(
        best.setting,
        best.weight_decay,
        best.learning_rate,
        trials,
        eps_factor=best.eps_factor,
        clean_floor=floor,
        source=row.source,
    )
