"""Tuning a table's rows together, stage by stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from ...defenses import GRID_SIZE, Defense
from ...storage import Work
from ...training import Trainer
from ...workers import Task
from .._records import Hyperparameters, Protocol, Trial, Tuning
from ._search import SHARED, RowSearch, as_tuned, shared_rounds
from ._selection import clean_floor, select
from ._shipped import shipped_searches
from ._trials import Attempt, TrialRunner

# Trials that need not run again, by their row's name and their hyperparameters.
Known = dict[tuple[str, Hyperparameters], Trial]


class Tuner:
    """Tunes a set of rows together. The order in which they joined a folder changes nothing."""

    def __init__(
        self,
        trainer: Trainer,
        protocol: Protocol,
        baseline: Defense,
        work: Work,
        forks: Callable[[int], int],
    ) -> None:
        """Set up a search in which the fine-tuned rows start from `baseline`.

        `forks` gives the number of processes for a number of runs.
        """
        self.runner, self.baseline, self.forks = (
            TrialRunner(trainer, protocol, work),
            baseline,
            forks,
        )
        self.earlier: list[Mapping[str, Tuning]] = []  # Searches under the same settings.

    def tune(
        self, rows: Sequence[Defense], stored: Mapping[str, Tuning], *, may_be_shipped: bool
    ) -> dict[str, Tuning]:
        """Return each row's search. Fine-tuned rows come second, after their baseline."""
        shipped = (
            shipped_searches(self.runner.protocol, rows, self.baseline) if may_be_shipped else []
        )
        if whole := next((search for search in shipped if len(search) == len(rows)), None):
            return whole
        self.earlier = [*shipped, stored]
        tuning = self._search([row for row in rows if not row.fine_tuned], {})
        return tuning | self._search([row for row in rows if row.fine_tuned], tuning)

    def _search(self, rows: list[Defense], settled: Mapping[str, Tuning]) -> dict[str, Tuning]:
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
        if any(attempt.start for attempt in attempts):
            self._run_each([partial(self.runner.prepare, start) for start in starts], len(searches))
        self._run_each(
            [partial(self.runner.scored, attempt) for attempt in attempts], len(searches)
        )
        for key, trial in new.items():
            known[key] = Trial.pooled(list(map(self.runner.scored, trial)))

    def _run_each(self, tasks: Sequence[Task], rows: int) -> None:
        forks = self.forks(rows * GRID_SIZE)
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
